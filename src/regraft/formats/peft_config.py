"""`adapter_config.json`, and PEFT's rules for which module each setting reaches."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Annotated, Any, Literal

import regex
from pydantic import AfterValidator, BaseModel, ConfigDict, FiniteFloat, PositiveInt

from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json, validated

PEFT_VERSION = "0.22.0"
"""The version whose file format is written."""
NO_TARGETS = "dummy-target-modules"
"""PEFT's own value of `target_modules` for an adapter that only replaces tensors."""

# PEFT adds these to modules_to_save for a task, whatever the config lists.
_CLASSIFIERS = ("classifier", "score", "pre_classifier")
TASK_HEADS = {"SEQ_CLS": _CLASSIFIERS, "TOKEN_CLS": _CLASSIFIERS, "QUESTION_ANS": ("qa_outputs",)}

# Initialisations that leave the base's weights alone.
_PLAIN_INITS = ("gaussian", "eva", "orthogonal", "mica", "nora")
# Fields that only steer training or record history.
_HARMLESS = {
    *("fan_in_fan_out", "inference_mode", "runtime_config", "megatron_core", "megatron_config"),
    *("qalora_group_size", "eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config"),
    *("modules_to_tie", "target_modules_to_tie", "merge_weights"),
}
_NOT_A_MERGE = {
    "alora_invocation_tokens": "an activated LoRA acts only after its invocation tokens",
    "layer_replication": "it adds layers to the model",
    "use_qalora": "QALoRA pools its inputs",
    "use_bdlora": "its factors are block-diagonal",
    "arrow_config": "Arrow routes among several adapters",
}


# A pattern comes from a downloaded file, and so may cost neither much time nor much memory.
_LONGEST = 100_000
_MOST_REPEATS = 10_000
_SECONDS = 1.0


def checked(pattern: str) -> str:
    """For pydantic. PEFT reads it with `re`, so that decides what is valid."""
    if len(pattern) > _LONGEST:
        raise ValueError(f"a pattern may have {_LONGEST:,} characters at most")
    # Compiling unrolls counted repeats, and nested ones multiply.
    if math.prod(max(int(count), 1) for count in re.findall(r"\{\s*0*([0-9]{1,6})", pattern)) > _MOST_REPEATS:
        raise ValueError(f"the counted repeats of a pattern may come to {_MOST_REPEATS:,} at most")
    try:
        re.compile(f"(.*\\.)?({pattern})$")
        _compiled(pattern)
    except (re.error, regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{pattern!r:.200} is not a regular expression ({error})") from None
    return pattern


def search(pattern: str, name: str) -> "regex.Match[str] | None":
    try:
        return _compiled(pattern).search(name, timeout=_SECONDS)
    except TimeoutError:
        raise RegraftError(
            f"The pattern {pattern!r:.200} in the adapter's config takes over {_SECONDS:g} s on {name}. Simplify it."
        ) from None
    except regex.error as error:
        raise RegraftError(f"The pattern {pattern!r:.200} in the adapter's config cannot be used: {error}.") from None


@lru_cache(maxsize=8192)
def _compiled(pattern: str) -> "regex.Pattern[str]":
    return regex.compile(pattern)


_Pattern = Annotated[str, AfterValidator(checked)]


class PeftConfig(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True)

    peft_type: str = "LORA"
    peft_version: str | None = None
    task_type: str | None = None
    auto_mapping: dict[str, Any] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_dropout: FiniteFloat = 0
    lora_alpha: FiniteFloat = 8
    rank_pattern: dict[_Pattern, PositiveInt] | None = None
    alpha_pattern: dict[_Pattern, FiniteFloat] | None = None
    target_modules: list[str] | _Pattern | None = None
    exclude_modules: list[str] | _Pattern | None = None
    target_parameters: list[str] | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[_Pattern] | _Pattern | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    bias: Literal["none", "all", "lora_only"] = "none"
    init_lora_weights: bool | str = True
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    ensure_weight_tying: bool = False

    @property
    def version(self) -> tuple[int, ...]:
        """The major and minor version of the PEFT that saved it. Those before 0.18 did not say."""
        return tuple(map(int, re.findall(r"[0-9]{1,6}", self.peft_version or "0")[:2]))

    @property
    def transposes_every_stack(self) -> bool:
        """Before 0.19, PEFT read any stack of experts as [experts, in, out], whatever its module said."""
        return self.version < (0, 19)

    def rank_of(self, name: str) -> int:
        return int(_first_match(self.rank_pattern, name, self.r))

    def alpha_of(self, name: str) -> float:
        return _first_match(self.alpha_pattern, name, self.lora_alpha)

    def scale_of(self, name: str) -> float:
        rank = self.rank_of(name)
        return self.alpha_of(name) / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def saved_by_name(self) -> list[str]:
        """With `ensure_weight_tying`, PEFT moves a saved embedding's tied partners to a list of their own."""
        return [*(self.modules_to_save or []), *((self.model_extra or {}).get("modules_to_tie") or [])]

    @property
    def saved_modules(self) -> list[str]:
        return [*self.saved_by_name, *TASK_HEADS.get(self.task_type or "", ())]

    def saves(self, name: str) -> bool:
        """Whether a module or tensor is at or under one that is stored whole."""
        return any(f".{module}." in f".{name}." for module in self.saved_modules)

    def saved_by_suffix(self, name: str) -> bool:
        """Older versions of PEFT matched modules_to_save inside a word, so that `norm` took in `input_layernorm`."""
        return any(f"{module}." in f"{name}." for module in self.modules_to_save or [])

    def targets(self, module: str) -> bool | None:
        """Whether a module gets a LoRA; None where the config leaves that to PEFT's defaults."""
        if self.saves(module) or _selects(self.exclude_modules, module):
            return False
        if self.target_modules == "all-linear" or (self.target_modules is None and not self.target_parameters):
            return None
        if not isinstance(self.target_modules, list) or module in self.target_modules:
            return _selects(self.target_modules, module)
        return _selects(self.target_modules, module) and self._in_chosen_layers(module)

    def targets_parameter(self, name: str) -> bool:
        return _selects(self.target_parameters, name)

    def unmergeable(self) -> Iterator[str]:
        """Why W + BA would not be what this adapter computes."""
        start = self.init_lora_weights
        if isinstance(start, str) and start.lower() not in _PLAIN_INITS:
            yield (
                f"init_lora_weights is {start!r}, so its factors belong to a modified base. Save it from PEFT with "
                "path_initial_model_for_weight_conversion, which turns it into a plain LoRA."
            )
        for field, value in (self.model_extra or {}).items():
            if value and field not in _HARMLESS:
                reason = _NOT_A_MERGE.get(field, "regraft does not know whether it changes the maths")
                yield f"{field} is set: {reason}."

    def _in_chosen_layers(self, module: str) -> bool:
        chosen = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        if not chosen:
            return True
        lists = [self.layers_pattern] if isinstance(self.layers_pattern, str) else self.layers_pattern
        matches = (search(rf"(?:^|\.)(?:{name})\.(?P<index>\d+)\.", module) for name in lists or [r"(?<=\.)[^.]*"])
        return next((int(match["index"]) in chosen for match in matches if match), False)


def read_peft_config(content: Json, label: str) -> PeftConfig:
    kind = str(content.get("peft_type") or "LORA")
    if kind != "LORA":
        raise RegraftError(f"{label} is not a LoRA", [f"its peft_type is {kind}, and regraft reads only LORA."])
    return validated(PeftConfig, {key: value for key, value in content.items() if value is not None}, label)


def rank_pattern(ranks: Mapping[str, int], usual: int) -> dict[str, int]:
    """A short name where all the modules that have it agree, else each one's full name, anchored."""
    by_short: dict[str, set[int]] = {}
    for name, rank in ranks.items():
        by_short.setdefault(name.rpartition(".")[2], set()).add(rank)
    pattern = {}
    for name, rank in ranks.items():
        short = name.rpartition(".")[2]
        if rank != usual:
            pattern[re.escape(short) if len(by_short[short]) == 1 else f"^{re.escape(name)}"] = rank
    return pattern


def has_suffix(name: str, suffixes: Iterable[str]) -> bool:
    """PEFT's match for a list of names: the whole name, or its end after a dot."""
    return f".{name}".endswith(tuple(f".{suffix}" for suffix in suffixes))


def _selects(selector: list[str] | str | None, name: str) -> bool:
    return bool(search(rf"\A(?:{selector})\Z", name)) if isinstance(selector, str) else has_suffix(name, selector or [])


def _first_match(patterns: dict[str, int] | dict[str, float] | None, name: str, default: float) -> float:
    return next((value for key, value in (patterns or {}).items() if search(f"^(.*\\.)?({key})$", name)), default)
