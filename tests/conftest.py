import os
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from hypothesis import settings

from regraft.tensors.spec import Spec
from support import simulated, tiny
from support.hubs import hub  # noqa: F401

# Ray is to stay on the loopback interface, and to report to nobody.
os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
settings.register_profile("regraft", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("regraft")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
if os.environ.get("PYTEST_XDIST_WORKER"):
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="what device='auto' means in the tests")
    parser.addoption("--simulate", action="store_true", help="stand in for that device; see tests/support/simulated.py")


@pytest.fixture(autouse=True, scope="session")
def device(request):
    """Pin `auto`, so that the suite tests the device that was asked for."""
    from regraft.engine import devices

    chosen = request.config.getoption("--device")
    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--simulate"):
            chosen = simulated.install(like=chosen)
            patch.setattr(devices, "DEVICES", [chosen, *devices.DEVICES])
        patch.setattr(devices, "devices_here", lambda: [chosen, "cpu"])
        if chosen != "cpu":  # Under `auto` a merge would keep to the CPU's kernels.
            patch.setattr("regraft.merging.merged.KERNEL_DEVICES", ("cpu",))
        yield chosen


@pytest.fixture(autouse=True, scope="session")
def state_folder(tmp_path_factory):
    """The notes of where each output's inputs are, and copies of models' own code, stay out of the home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path_factory.mktemp("modules")))
        yield


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("it needs pytest --device cuda or mps")
    return device


@pytest.fixture
def block_elements(monkeypatch):
    """Sets the size of a block, so that a tiny tensor has several."""
    # Equal specs are shared, and would keep the size that another test saw.
    monkeypatch.setattr(Spec, "block_size", property(Spec.block_size.func))
    return lambda count: monkeypatch.setattr("regraft.tensors.spec.BLOCK_ELEMENTS", count)


@pytest.fixture
def base(tmp_path):
    return tiny.save(tiny.build(), tmp_path / "base")


@pytest.fixture
def tuned(tmp_path):
    """`base` with a LoRA of rank 2 merged into q and v."""
    return tiny.save(tiny.plant(tiny.build(), "q_proj", "v_proj"), tmp_path / "tuned")


@pytest.fixture
def adapter(tmp_path):
    """A LoRA for `base`, as PEFT saves it."""
    return tiny.save(tiny.with_lora(tiny.build(), target_modules=["q_proj", "v_proj"]), tmp_path / "adapter")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def published():
    """Gives a real model's folder."""

    def download(name):
        patterns = ["*.json", "*.txt", "*.model", "*.jinja", "model.safetensors"]
        try:
            return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
        except Exception as error:
            pytest.skip(f"{name} cannot be downloaded: {error}")

    return download
