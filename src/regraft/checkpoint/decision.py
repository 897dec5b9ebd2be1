"""The folder of a laya or thx01 decision model."""

from pathlib import Path

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.formats.jsonfiles import dump_json

CONFIG = "rl_agent_config.json"
TYPES = ("choice", "score", "noul")
_TOKENIZER_CONFIG = f"tokenizer/{sidefiles.TOKENIZER_CONFIG}"


def is_decision_model(checkpoint: Checkpoint) -> bool:
    return CONFIG in checkpoint.files


def with_settled_tokenizer(checkpoint: Checkpoint) -> dict[str, Path | bytes]:
    """The side files, with the tokenizer's config in the form that both packages rewrite it to on loading."""
    stored = checkpoint.json(_TOKENIZER_CONFIG)
    settled = dict(stored)
    if stored and stored.get("tokenizer_class") in (None, "TokenizersBackend"):
        settled = {key: value for key, value in stored.items() if key not in ("backend", "is_local")}
        settled["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(extra := stored.get("extra_special_tokens"), list):
        settled["extra_special_tokens"] = {f"extra_{at}": token for at, token in enumerate(extra)}
    return {**checkpoint.files, **({_TOKENIZER_CONFIG: dump_json(settled)} if settled != stored else {})}
