"""What vLLM and llama.cpp would refuse or silently ignore. docs/adapters.md says which versions this describes."""

import math
from collections.abc import Iterator

from regraft import wording
from regraft.adapters.adapter import Adapter, unwrapped
from regraft.adapters.placement import Placement
from regraft.engine.digests import same_values
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.formats.peft_config import has_suffix
from regraft.tensors.names import ancestors, owner_of

Objection = tuple[bool, str]
"""Whether it is a fault rather than a warning, and the message."""

_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)
_VLLM_INITS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
_VARIANTS = ("alora_invocation_tokens", "layer_replication", "use_bdlora", "use_qalora")


def objections(runner: Runner, runtime: str, adapter: Adapter, placement: Placement) -> Iterator[Objection]:
    name = "vLLM" if runtime == "vllm" else runtime
    copies = [key for key in adapter.whole if key.endswith(".base_layer.weight")]
    pairs = {key: (adapter.whole[key], own) for key in copies if (own := placement.view.tensors.get(unwrapped(key)))}
    same = runner.run_keyed(
        "Comparing", {key: Job(same_values, pair, pair[0].spec.nbytes) for key, pair in pairs.items()}
    )
    if changed := [unwrapped(key) for key in copies if not same.get(key)]:
        yield True, f"{name} silently skips the adapter's own {wording.listing(changed)}, which is not the base's."
    if adapter.extra:
        yield True, f"{name} silently ignores {wording.listing(adapter.extra, 2)}."
    if any(change.form.is_stack for change in placement.changes.values()):
        yield False, f"regraft does not know how {name} treats a LoRA on fused experts."
    whole = [key for key in (*adapter.whole, *adapter.token_rows) if key not in copies]
    yield from (_vllm if runtime == "vllm" else _llama_cpp)(adapter, placement, whole)


def _vllm(adapter: Adapter, placement: Placement, whole: list[str]) -> Iterator[Objection]:
    config, architecture = adapter.config, placement.view.architecture
    start, extras = config.init_lora_weights, config.model_extra or {}
    if lacking := [field for field in ("r", "lora_alpha", "target_modules") if field not in config.model_fields_set]:
        yield True, f"vLLM needs {wording.listing(lacking)} in the config."
    refused = {
        "DoRA": config.use_dora,
        "lora_bias": config.lora_bias,
        f"bias={config.bias!r}": config.bias != "none",
        f"init_lora_weights={start!r}": isinstance(start, str) and start not in _VLLM_INITS,
    } | {field: bool(extras.get(field)) for field in _VARIANTS}
    yield from ((True, f"vLLM refuses {feature}.") for feature, is_used in refused.items() if is_used)
    if others := [key for key in whole if not any(has_suffix(own, ("classifier", "score")) for own in ancestors(key))]:
        yield True, f"vLLM refuses whole tensors other than a classifier's: {wording.listing(others, 3)}."
    tables = [name for name in placement.changes if owner_of(name) in (architecture.embedding, architecture.head)]
    if tables:
        yield True, f"vLLM silently skips the LoRA on {wording.listing(tables)} unless enable_embedding_modules is set."
    rank = max(adapter.ranks, default=0)
    if (limit := next((choice for choice in _VLLM_RANKS if choice >= rank), None)) is None:
        yield True, f"vLLM takes ranks up to {_VLLM_RANKS[-1]}, and this has {rank}."
    elif limit > _VLLM_RANKS[0]:
        yield False, f"Rank {rank} is above vLLM's default limit. Start it with --max-lora-rank {limit}."


def _llama_cpp(adapter: Adapter, placement: Placement, whole: list[str]) -> Iterator[Objection]:
    config, view = adapter.config, placement.view
    if config.use_dora or config.lora_bias:
        yield True, f"llama.cpp's converter exits on {'DoRA' if config.use_dora else 'a LoRA bias'}."
    if norms := [key for key in whole if "norm" in key]:
        yield True, f"llama.cpp converts {wording.listing(norms, 2)} and then silently ignores them."
    if others := [key for key in whole if key not in norms]:
        yield True, f"llama.cpp's converter exits on whole tensors: {wording.listing(others, 3)}."
    head = f"{view.architecture.head}.weight"
    if head in placement.changes and head in view.ties:
        yield True, f"llama.cpp's converter exits on a LoRA for {head}, which the base does not store."
    misread = [
        path for path in adapter.factors if not math.isclose(config.alpha_of(unwrapped(path)), config.lora_alpha)
    ]
    if misread:
        yield True, f"llama.cpp silently ignores alpha_pattern, so {wording.listing(misread, 2)} get the wrong scale."
    if config.use_rslora:
        yield False, "Older versions of llama.cpp ignore rsLoRA, and so use too small a scale."
    if any(config.unmergeable()):
        yield True, "llama.cpp would take this for a plain LoRA, which it is not."
