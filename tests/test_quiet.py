"""No library's advice reaches the terminal, and a program's own logging is left as it was."""

import io
import logging
import subprocess
import sys
import warnings

import pytest

import regraft
from regraft.quiet import quietly
from support import tiny

# The library is imported during the call, and sets up its logger then, as transformers does.
PROGRAM = """
import logging, sys, warnings
import regraft, regraft.checks.inspect as inspecting

LIBRARY = '''
import logging, warnings
logger = logging.getLogger("peft")
logger.setLevel(logging.WARNING)
logger.addHandler(logging.StreamHandler())
def advise(when):
    logger.warning(f"logged {when}")
    logging.getLogger("bitsandbytes.backends").warning(f"kernels {when}")
    warnings.warn(f"warned {when}")
'''
library, inspect_model = {"__name__": "peft.utils"}, inspecting.inspect_model

def noisy(*arguments):
    exec(LIBRARY, library)
    library["advise"]("inside")
    logging.getLogger("mine").warning("my log")
    warnings.warn("my warning")
    return inspect_model(*arguments)

inspecting.inspect_model = noisy
regraft.inspect(sys.argv[1])
library["advise"]("after")
"""


def test_libraries_are_quiet_only_during_a_call_and_the_program_never(base):
    said = subprocess.run([sys.executable, "-c", PROGRAM, base], check=True, capture_output=True, text=True).stderr
    assert "inside" not in said
    wanted = ("my log", "my warning", "logged after", "kernels after", "warned after")
    assert [words for words in wanted if words not in said] == []


def test_calls_that_overlap_leave_nothing_behind():
    before = list(warnings.filters), logging.getLogRecordFactory()
    first, second = quietly(), quietly()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert logging.getLogRecordFactory() is not before[1]
    second.__exit__(None, None, None)
    assert (warnings.filters, logging.getLogRecordFactory()) == before


@pytest.mark.parametrize("is_terminal", [True, False])
def test_only_a_large_download_has_a_bar_and_only_in_a_terminal(is_terminal, hub, monkeypatch):
    tiny.save(tiny.build(), hub.remote)
    screen = io.StringIO()
    monkeypatch.setattr(screen, "isatty", lambda: is_terminal)
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(sys.modules["huggingface_hub.utils.tqdm"], "progress_bar_states", {})
    monkeypatch.setattr("regraft.checkpoint.hub._FEWEST_BYTES_SHOWN", 50_000)
    regraft.diff("org/name", hub.remote)
    assert ("model.safetensors" in screen.getvalue(), "config.json" in screen.getvalue()) == (is_terminal, False)
