"""What a sentence-transformers folder says is done around its model: prompts, pooling, and the modules after that."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from gguf import PoolingType
from pydantic import TypeAdapter, ValidationError

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json, dump_json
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
GGUF_POOLING = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
"""The modes that llama.cpp has."""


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
    def uses_template(self) -> bool:
        """Whether it says that each text goes through the chat template."""
        return "message" in (self.transformer.get("modality_config") or ())

    @property
    def has_typed_content(self) -> bool:
        """Whether that template is given a message's content as a list of parts."""
        return self.uses_template and self.transformer["modality_config"]["message"].get("format") == "structured"

    @property
    def template_options(self) -> Json:
        return (self.transformer.get("processing_kwargs") or {}).get("chat_template") or {}

    @property
    def lowers_case(self) -> bool:
        return bool(self.transformer.get("do_lower_case"))

    @property
    def longest(self) -> int | None:
        """The tokens after which a text is cut off."""
        return self.transformer.get("max_seq_length")


def pooling_files(pooling_type: object, width: int) -> dict[str, bytes]:
    """The files that make a model an embedder with one of llama.cpp's poolings. Any other has none."""
    if (mode := next((mode for mode, kind in GGUF_POOLING.items() if kind == pooling_type), None)) is None:
        return {}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (path, kind) in enumerate({"": "Transformer", "1_Pooling": "Pooling"}.items())
    ]
    flags = {f"pooling_mode_{POOLING_FLAGS[other]}": other == mode for other in GGUF_POOLING}
    return {
        sidefiles.MODULES: json.dumps(modules, indent=2).encode(),
        "1_Pooling/config.json": dump_json({"word_embedding_dimension": width} | flags),
    }
