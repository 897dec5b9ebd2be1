"""What vLLM and llama.cpp would refuse or silently ignore. docs/adapters.md says which versions this describes."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from regraft import wording
from regraft.adapters.adapter import Adapter, unwrapped
from regraft.adapters.peft import PeftAdapter
from regraft.adapters.placement import Placement
from regraft.engine.digests import same_values
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.formats.peft_config import has_suffix
from regraft.models.roles import AUDIO, PROJECTOR, VISION
from regraft.tensors.names import ancestors, owner_of


class Objection(NamedTuple):
    message: str
    is_fault: bool = True
    """Otherwise it is a warning."""


_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)
_VLLM_INITS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
_VLLM_SAVED = ("classifier", "score")
_VARIANTS = ("alora_invocation_tokens", "layer_replication", "use_bdlora", "use_qalora")


def objections(runner: Runner, runtime: str, adapter: Adapter, placement: Placement) -> Iterator[Objection]:
    assert isinstance(adapter, PeftAdapter)
    name = "vLLM" if runtime == "vllm" else runtime
    copies = [key for key in adapter.whole if key.endswith(".base_layer.weight")]
    pairs = {key: (adapter.whole[key], old) for key in copies if (old := placement.view.tensors.get(unwrapped(key)))}
    same = runner.run_keyed(
        "Comparing", {key: Job(same_values, pair, pair[0].spec.nbytes) for key, pair in pairs.items()}
    )
    if changed := [unwrapped(key) for key in copies if not same.get(key)]:
        yield Objection(f"{name} silently skips the adapter's own {wording.listing(changed)}, which is not the base's.")
    if ignored := [*adapter.extra, *adapter.components]:
        yield Objection(f"{name} silently ignores {wording.listing(ignored, 2)}.")
    if adapter.checkpoint.chat_templates not in ({}, placement.view.checkpoint.chat_templates):
        option = "--chat-template" if runtime == "vllm" else "--chat-template-file"
        yield Objection(f"{name} uses the base's chat template, and the adapter brings another. Give it with {option}.")
    if any(change.form.is_stack for change in placement.changes.values()):
        yield Objection(f"regraft does not know how {name} treats a LoRA on fused experts.", is_fault=False)
    whole = [key for key in (*adapter.whole, *adapter.token_rows) if key not in copies]
    yield from (_vllm if runtime == "vllm" else _llama_cpp)(adapter, placement, whole)


def _on_towers(placement: Placement) -> list[str]:
    return [name for name in placement.changes if any(part.search(name) for part in (VISION, AUDIO, PROJECTOR))]


def _vllm(adapter: PeftAdapter, placement: Placement, whole: list[str]) -> Iterator[Objection]:
    config, architecture = adapter.config, placement.view.architecture
    start, extras = config.init_lora_weights, config.model_extra or {}
    if lacking := [field for field in ("r", "lora_alpha", "target_modules") if field not in config.model_fields_set]:
        yield Objection(f"vLLM needs {wording.listing(lacking)} in the config.")
    refused = {
        "DoRA": config.use_dora,
        "lora_bias": config.lora_bias,
        f"bias={config.bias!r}": config.bias != "none",
        f"init_lora_weights={start!r}": isinstance(start, str) and start not in _VLLM_INITS,
    } | {field: bool(extras.get(field)) for field in _VARIANTS}
    yield from (Objection(f"vLLM refuses {feature}.") for feature, is_used in refused.items() if is_used)
    if others := [key for key in whole if not any(has_suffix(above, _VLLM_SAVED) for above in ancestors(key))]:
        yield Objection(f"vLLM refuses whole tensors other than a classifier's: {wording.listing(others, 3)}.")
    elif listed := [module for module in config.modules_to_save or [] if module not in _VLLM_SAVED]:
        yield Objection(
            f"vLLM refuses {wording.listing(listed)} in modules_to_save, even with no tensors of that name."
        )
    if towers := _on_towers(placement):
        yield Objection(
            f"By default vLLM silently skips a LoRA outside the language model: {wording.listing(towers, 2)}."
        )
    tables = [name for name in placement.changes if owner_of(name) in (architecture.embedding, architecture.head)]
    if tables:
        yield Objection(
            f"vLLM silently skips the LoRA on {wording.listing(tables)} unless enable_embedding_modules is set."
        )
    rank = max(adapter.ranks, default=0)
    if (limit := next((choice for choice in _VLLM_RANKS if choice >= rank), None)) is None:
        yield Objection(f"vLLM takes ranks up to {_VLLM_RANKS[-1]}, and this has {rank}.")
    elif limit > _VLLM_RANKS[0]:
        yield Objection(
            f"Rank {rank} is above vLLM's default limit. Start it with --max-lora-rank {limit}.", is_fault=False
        )


def _llama_cpp(adapter: PeftAdapter, placement: Placement, whole: list[str]) -> Iterator[Objection]:
    config, view = adapter.config, placement.view
    if config.use_dora or config.lora_bias:
        yield Objection(f"llama.cpp's converter exits on {'DoRA' if config.use_dora else 'a LoRA bias'}.")
    if norms := [key for key in whole if "norm" in key]:
        yield Objection(f"llama.cpp converts {wording.listing(norms, 2)} and then silently ignores them.")
    if others := [key for key in whole if key not in norms]:
        yield Objection(f"llama.cpp's converter exits on whole tensors: {wording.listing(others, 3)}.")
    head = f"{view.architecture.head}.weight"
    if head in placement.changes and head in view.ties:
        yield Objection(f"llama.cpp's converter exits on a LoRA for {head}, which the base does not store.")
    misread = [
        path for path in adapter.factors if not math.isclose(config.alpha_of(unwrapped(path)), config.lora_alpha)
    ]
    if misread:
        yield Objection(
            f"llama.cpp silently ignores alpha_pattern, so {wording.listing(misread, 2)} get the wrong scale."
        )
    if config.use_rslora:
        yield Objection("llama.cpp silently ignores rsLoRA, and so uses too small a scale.")
    if towers := _on_towers(placement):
        yield Objection(f"llama.cpp has no LoRA outside the language model: {wording.listing(towers, 2)}.")
    if any(config.unmergeable()):
        yield Objection("llama.cpp would take this for a plain LoRA, which it is not.")
