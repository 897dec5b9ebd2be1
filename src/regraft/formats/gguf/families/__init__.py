"""The families of models that regraft maps to GGUF and back. Each group of them has a file here."""

import numpy as np

from regraft.formats.gguf.families import (
    bert,
    deepseek,
    gemma,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    nemotron,
    olmo,
    phi3,
    qwen,
    qwen3_5,
)
from regraft.formats.gguf.families.family import EMBEDDING, HEAD, Family
from regraft.formats.gguf.families.settings import ROPE_TABLES, Header, PositiveFloat, Size, rope_section, window_of
from regraft.formats.gguf.file import ARCHITECTURE, Metadata
from regraft.formats.jsonfiles import Json

__all__ = [
    "EMBEDDING",
    "FAMILIES",
    "HEAD",
    "KEYS",
    "MODEL_TYPES",
    "ROPE_TABLES",
    "Family",
    "PositiveFloat",
    "Size",
    "family_for",
    "family_in",
    "header_of",
    "rope_section",
    "window_of",
    "with_usual_names",
]

FAMILIES: tuple[type[Family], ...] = (
    *(llama.Llama, llama.Mistral, llama.Mixtral, llama.Ministral3, llama.SmolLm3),
    *(qwen.Qwen2Vl, qwen.Qwen2, qwen.Qwen2Moe, qwen.Qwen3Vl, qwen.Qwen3VlMoe, qwen.Qwen3, qwen.Qwen3Moe),
    *(qwen3_5.Qwen3Next, qwen3_5.Qwen35, qwen3_5.Qwen35Moe),
    *(gemma.Gemma2, gemma.Gemma3, gemma.Gemma4, gemma.Gemma4Moe),
    *(granite.Granite, granite.GraniteMoe, granite.GraniteMoeShared),
    *(granite.Granite4, granite.Granite4Moe, granite.GraniteHybrid, granite.GraniteHybridMoe),
    *(deepseek.DeepseekV3, deepseek.Glm4Moe),
    *(nemotron.NemotronH, nemotron.NemotronHMoe),
    *(lfm2.Lfm2, lfm2.Lfm2Moe),
    *(olmo.Olmo2, olmo.Olmo3),
    *(gpt_oss.GptOss, phi3.Phi3, gpt2.Gpt2),
    *(bert.Bert, bert.Roberta, bert.DistilBert, bert.NomicBert, bert.ModernBert),
)
"""Where several could take a config or a header, the first does."""
MODEL_TYPES = sorted({name for family in FAMILIES for name in family.model_types if not name.endswith("_text")})
KEYS = gpt_oss.GptOss.table("header_keys")
"""The keys that many architectures have, each with the usual name of the field that it states."""


def family_for(config: Json) -> type[Family] | None:
    return next((family for family in FAMILIES if family.claims(config)), None)


def family_in(fields: Metadata) -> type[Family] | None:
    named = [family for family in FAMILIES if family.architecture == str(fields.get(ARCHITECTURE))]
    header = header_of(fields)
    return next((family for family in named if family.reads(header)), next(iter(named), None))


def header_of(fields: Metadata) -> Header:
    prefix = f"{fields.get(ARCHITECTURE)}."
    return {
        key.removeprefix(prefix): value.tolist() if isinstance(value, np.generic | np.ndarray) else value
        for key, value in fields.items()
        if key.startswith(prefix)
    }


def with_usual_names(config: Json) -> Json:
    """The config of any family, with the fields that go by several names also under the usual one."""
    others = gpt2.Gpt2.aliases | qwen.QwenExperts.aliases
    return {usual: config[other] for usual, other in others.items() if other in config} | config
