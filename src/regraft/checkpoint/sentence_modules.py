"""What a sentence-transformers folder says is done around its model: prompts, pooling, and the modules after that."""

from dataclasses import dataclass
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json
from regraft.results import Record

POOLING_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
"""Each mode, and the flag that older configs have for it. Several are concatenated in this order."""


class _Listed(Record):
    type: str
    path: str


_LISTED = TypeAdapter(list[_Listed])


class Module(NamedTuple):
    kind: str
    """Its class."""
    folder: str
    config: Json


@dataclass(frozen=True)
class SentenceModules:
    modules: list[Module]
    """Empty for a folder that is not sentence-transformers'."""
    general: Json
    transformer: Json
    """The settings of the module that holds the model."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "SentenceModules":
        if sidefiles.MODULES not in checkpoint.files:
            return cls([], {}, {})
        try:
            listed = _LISTED.validate_json(sidefiles.read_bytes(checkpoint.files[sidefiles.MODULES]))
        except ValidationError:
            raise RegraftError(f"{sidefiles.MODULES} in {checkpoint.label} is not a list of modules.") from None
        modules = [
            Module(one.type.rpartition(".")[2], one.path, checkpoint.json(f"{one.path}/config.json")) for one in listed
        ]
        return cls(modules, *map(checkpoint.json, ("config_sentence_transformers.json", "sentence_bert_config.json")))

    def first(self, kind: str) -> Module | None:
        return next((module for module in self.modules if module.kind == kind), None)

    @property
    def pooling_modes(self) -> tuple[str, ...]:
        if (module := self.first("Pooling")) is None:
            return ()
        flagged = [mode for mode, flag in POOLING_FLAGS.items() if module.config.get(f"pooling_mode_{flag}")]
        named = module.config.get("pooling_mode") or flagged or "mean"
        return (named,) if isinstance(named, str) else tuple(named)

    @property
    def pools_prompt(self) -> bool:
        return all(module.config.get("include_prompt", True) for module in self.modules)

    @property
    def prompts(self) -> dict[str, str]:
        return {name: prompt for name, prompt in (self.general.get("prompts") or {}).items() if prompt}

    @property
    def default_prompt(self) -> str:
        """The name of the prompt that is used when none is asked for."""
        return self.general.get("default_prompt_name") or ""

    @property
    def lowers_case(self) -> bool:
        return bool(self.transformer.get("do_lower_case"))

    @property
    def longest(self) -> int | None:
        """The tokens after which a text is cut off."""
        return self.transformer.get("max_seq_length")
