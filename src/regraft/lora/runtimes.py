"""What each runtime would refuse or silently ignore. The docs say which versions this describes."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from regraft import wording
from regraft.adapters.adapter import Adapter, unwrapped
from regraft.adapters.diffusion import COMFYUI, DIFFUSERS, KOHYA, DiffusionAdapter, address_of, is_unet_attention
from regraft.adapters.layouts import NetworkNames
from regraft.adapters.peft import PeftAdapter
from regraft.adapters.placement import Change, Placement
from regraft.checkpoint.diffusion import denoiser_of
from regraft.engine.digests import same_values
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.formats.peft_config import has_suffix
from regraft.models.diffusers_names import lora_targets
from regraft.models.roles import is_in_tower
from regraft.tensors.derived import Slice
from regraft.tensors.names import ancestors, owner_of


class Objection(NamedTuple):
    message: str
    is_fault: bool = True
    """Otherwise it is a warning."""


_NAMES = {"vllm": "vLLM", COMFYUI: "ComfyUI"}
_KINDS = ("LoHa", "LoKr", "Tucker LoCon")
_VLLM_RANKS = (16, 32, 64, 128, 256, 320, 512)
_VLLM_INITS = ("gaussian", "eva", "orthogonal", "mica", "lora_ga")
_VLLM_SAVED = ("classifier", "score")
_VARIANTS = ("alora_invocation_tokens", "layer_replication", "use_bdlora", "use_qalora")


def objections(runner: Runner, runtime: str, adapter: Adapter, placement: Placement) -> Iterator[Objection]:
    name, is_for_diffusion = _NAMES.get(runtime, runtime), runtime in (DIFFUSERS, COMFYUI)
    if ignored := [*adapter.extra, *adapter.components]:
        yield Objection(f"{name} silently ignores {wording.listing(ignored, 2)}.")
    if isinstance(adapter, DiffusionAdapter) and is_for_diffusion:
        yield from (_diffusers if runtime == DIFFUSERS else _comfyui)(adapter, placement)
    elif isinstance(adapter, PeftAdapter) and not is_for_diffusion:
        yield from _language_runtime(runner, runtime, adapter, placement)
    else:
        remedy = " `regraft adapter convert` writes one that it does." if is_for_diffusion else ""
        yield Objection(f"{name} does not load a {adapter.dialect} adapter into this model.{remedy}")


def _language_runtime(runner: Runner, runtime: str, adapter: PeftAdapter, placement: Placement) -> Iterator[Objection]:
    name = _NAMES.get(runtime, runtime)
    copies = [key for key in adapter.whole if key.endswith(".base_layer.weight")]
    pairs = {key: (adapter.whole[key], old) for key in copies if (old := placement.view.tensors.get(unwrapped(key)))}
    same = runner.run_keyed(
        "Comparing", {key: Job(same_values, pair, pair[0].spec.nbytes) for key, pair in pairs.items()}
    )
    if changed := [unwrapped(key) for key in copies if not same.get(key)]:
        yield Objection(f"{name} silently skips the adapter's own {wording.listing(changed)}, which is not the base's.")
    if adapter.checkpoint.chat_templates not in ({}, placement.view.checkpoint.chat_templates):
        option = "--chat-template" if runtime == "vllm" else "--chat-template-file"
        yield Objection(f"{name} uses the base's chat template, and the adapter brings another. Give it with {option}.")
    if any(change.form.is_stack for change in placement.changes.values()):
        yield Objection(f"regraft does not know how {name} treats a LoRA on fused experts.", is_fault=False)
    whole = [key for key in (*adapter.whole, *adapter.token_rows) if key not in copies]
    yield from (_vllm if runtime == "vllm" else _llama_cpp)(adapter, placement, whole)


def _on_towers(placement: Placement) -> list[str]:
    return list(filter(is_in_tower, placement.changes))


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


def _diffusers(adapter: DiffusionAdapter, placement: Placement) -> Iterator[Objection]:
    kinds = {kind: [stem for stem, module in adapter.modules.items() if module.kind == kind] for kind in _KINDS}
    magnitudes = [stem for stem, factors in adapter.factors.items() if factors.magnitude]
    networks = placement.view.architecture.networks
    dropped = {
        "has no loader for a LoHa": kinds["LoHa"],
        "has no loader for a Tucker core": kinds["Tucker LoCon"],
        "discards a DoRA's dora_scale": magnitudes if adapter.dialect != DIFFUSERS else [],
        "drops or refuses whole changes, as to norms and biases": [*adapter.differences, *adapter.whole],
        "loads no LoRA into a T5 encoder": [
            name for name in placement.changes if any(one.duty == "t5" and one.holds(name) for one in networks)
        ],
        "needs a convolution's factors in the shape of its kernel, which `adapter convert` gives them": [
            name for name, change in placement.changes.items() if _was_flattened(change)
        ],
        "takes the UNet's most common alpha for every attention layer, which `adapter convert` avoids": (
            _with_other_alphas(adapter)
        ),
        "skips a kohya text encoder's attention layers unless out_proj is among them": _without_out_proj(adapter),
        "cannot map these names to the model, which `adapter convert --to diffusers` avoids": _unmapped(
            adapter, placement
        ),
    }
    for reason, names in dropped.items():
        if names:
            yield Objection(f"diffusers {reason}: {wording.listing(names, 2)}.")
    if kinds["LoKr"]:
        yield Objection("diffusers loads a LoKr only for some families of models.", is_fault=False)


def _with_other_alphas(adapter: DiffusionAdapter) -> list[str]:
    alphas = {
        stem: round(adapter.scale_of(stem) * (module.rank or 0), 4)
        for stem, module in adapter.modules.items()
        if module.alpha and module.kind == "LoRA" and stem.startswith("lora_unet_")
    }
    usual = max(alphas.values(), key=Counter(alphas.values()).__getitem__, default=0)
    return [stem for stem, alpha in alphas.items() if alpha != usual and is_unet_attention(stem)]


def _without_out_proj(adapter: DiffusionAdapter) -> list[str]:
    attention = {stem: address_of(stem).network for stem in adapter.factors if re.match(r"lora_te.*_self_attn_", stem)}
    complete = {encoder for stem, encoder in attention.items() if stem.endswith("_out_proj")}
    return [stem for stem, encoder in attention.items() if encoder not in complete]


def _was_flattened(change: Change) -> bool:
    a = change.factors.a
    return isinstance(a, Slice) and a.whole.spec.shape != a.spec.shape and change.factors.product is None


def _unmapped(adapter: DiffusionAdapter, placement: Placement) -> list[str]:
    """The stems that diffusers' own converter, when it is asked, puts nowhere in the denoiser."""
    denoiser = denoiser_of(placement.view.architecture.networks)
    stems = [
        stem
        for stem, module in adapter.modules.items()
        if module.kind == "LoRA" and address_of(stem)[:2] in ((KOHYA, "denoiser"), (COMFYUI, "denoiser"))
    ]
    if denoiser is None or not stems:
        return []
    names = NetworkNames(placement.view, denoiser)
    keys = adapter.keys_of(stems)
    # One key that a converter does not know makes it fail, and then each module is asked about alone.
    targets = [*lora_targets(_joined(keys.values()), names.config).items()] or [
        target for module_keys in keys.values() for target in lora_targets(module_keys, names.config).items()
    ]
    layers = {f"{denoiser.name}.{owner_of(name)}" for name in names.in_diffusers if name.endswith(".weight")}
    loaded = {rows.name for module, rows in targets if module in layers}
    return [stem for stem in stems if loaded.isdisjoint(keys[stem])]


def _joined(tables: Iterable[dict[str, int]]) -> dict[str, int]:
    return {key: rows for table in tables for key, rows in table.items()}


def _comfyui(adapter: DiffusionAdapter, placement: Placement) -> Iterator[Objection]:
    modules, factors = adapter.modules, adapter.factors
    if misread := [stem for stem in modules if modules[stem].alpha is None and adapter.scale_of(stem) != 1]:
        yield Objection(
            f"ComfyUI does not read the alphas in the header, so {wording.listing(misread, 2)} get the wrong scale. "
            "`adapter convert` folds them in."
        )
    if by_output := [stem for stem in factors if factors[stem].magnitude and not factors[stem].magnitude_by_input]:
        yield Objection(
            f"ComfyUI divides a DoRA by the norm of the base's weight alone, and training by that of the adapted one: "
            f"{wording.listing(by_output, 2)}."
        )
    if biases := [stem for stem in factors if factors[stem].bias]:
        yield Objection(f"ComfyUI silently ignores the LoRA bias of {wording.listing(biases, 2)}.")
    if adapter.dialect == DIFFUSERS or any(stem.startswith(("lora_transformer_", "lycoris_")) for stem in factors):
        yield Objection("ComfyUI knows these names only for some families, and skips the rest.", is_fault=False)
