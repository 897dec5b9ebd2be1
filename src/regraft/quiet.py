"""Holding back the advice of libraries, which is about calls that the user did not make."""

import logging
import re
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_LIBRARIES = re.compile(
    r"(accelerate|bitsandbytes|compressed_tensors|diffusers|gguf|huggingface_hub|kernels|laya|numba|peft|PIL|ray"
    r"|tokenizers|torch\w*|tqdm|transformers\w*)(\.|$)"
)
# A library may put its warning down to its caller, or to a wrapper between the two.
_WARNERS = rf"{_LIBRARIES.pattern}|(regraft|contextlib|functools|importlib)(\.|$)"
_UNHEARD = logging.NOTSET - 1

_lock, _undo, _callers = threading.Lock(), ExitStack(), 0


@contextmanager
def quietly() -> Iterator[None]:
    """Every command runs inside this. The program's own logs and warnings pass, and none of its levels is touched.

    Threads may enter and leave in any order, so the first one in makes the change and the last one out undoes it.
    """
    global _callers
    with _lock:
        if not _callers:
            _undo.enter_context(_without_logs())
            _undo.enter_context(_without_warnings())
        _callers += 1
    try:
        yield
    finally:
        with _lock:
            _callers -= 1
            if not _callers:
                _undo.close()


@contextmanager
def _without_logs() -> Iterator[None]:
    """A library sets its logger's level as it is imported, so each record is put below every handler's level."""
    create = logging.getLogRecordFactory()

    def lowered(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = create(*arguments, **keywords)
        if _callers and _LIBRARIES.match(record.name or ""):
            record.levelno = _UNHEARD
        return record

    logging.setLogRecordFactory(lowered)
    try:
        yield
    finally:
        if logging.getLogRecordFactory() is lowered:  # Otherwise another has wrapped it meanwhile, and must stay.
            logging.setLogRecordFactory(create)


@contextmanager
def _without_warnings() -> Iterator[None]:
    """`catch_warnings` would also take away the filters that a library adds as it is imported."""
    warnings.filterwarnings("ignore", module=_WARNERS)
    filters: Any = warnings.filters
    added = filters[0]
    try:
        yield
    finally:
        if added in filters:
            filters.remove(added)
