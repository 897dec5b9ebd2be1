"""Model configs, as transformers understands them."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import transformers

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.sidefiles import SideFiles
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json, dump_json
from regraft.quiet import quietly

_GENERATION_DEFAULTS = {"use_cache": True, "output_attentions": False, "output_hidden_states": False}


class NoClass(Exception):
    """transformers cannot build this model. The message says why."""


@contextmanager
def or_no_class() -> Iterator[None]:
    try:
        with quietly():
            yield
    except (NoClass, RegraftError, MemoryError):
        raise
    except Exception as error:  # Configs and constructors raise whatever they like.
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise  # The machine is at fault, and not the model.
        raise NoClass(" ".join(str(error).split())[:200] or type(error).__name__) from error


def load_config(content: Json, files: SideFiles, *, trust_remote_code: bool) -> Any:
    """The config object, with its defaults filled in and old field names translated."""
    if "auto_map" in content and trust_remote_code:
        files = sidefiles.select(files, sidefiles.CODE)
    elif content.get("model_type") in list(transformers.CONFIG_MAPPING.keys()):
        files = {}
    elif "auto_map" in content:
        raise NoClass("its code is its own; pass --trust-remote-code to use it")
    else:
        raise NoClass(f"its model_type is {content.get('model_type')!r}" if content else "it has no config.json")
    with or_no_class(), sidefiles.as_folder({**files, sidefiles.CONFIG: dump_json(content)}) as folder:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def normalised(content: Json, files: SideFiles, *, trust_remote_code: bool) -> Json:
    """A config in the one form that every way of writing it loads as."""
    try:
        full: Json = load_config(content, files, trust_remote_code=trust_remote_code).to_dict()
    except NoClass:
        return content
    return full


def generation_settings(checkpoint: Checkpoint) -> Json:
    """What `generate` would start from, less the defaults that newer versions write out."""
    content = checkpoint.json(sidefiles.GENERATION_CONFIG)
    if sidefiles.GENERATION_CONFIG not in checkpoint.files:
        with suppress(NoClass), or_no_class():
            config = load_config(checkpoint.config, checkpoint.files, trust_remote_code=False)
            content = transformers.GenerationConfig.from_model_config(config).to_diff_dict()
    return {key: value for key, value in content.items() if _GENERATION_DEFAULTS.get(key) != value}
