"""What each runtime would refuse or silently ignore. The docs say which versions this describes."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from regraft import wording
from regraft.adapters.adapter import Adapter, unwrapped
from regraft.adapters.diffusion import (
    COMFYUI,
    DIFFUSERS,
    KOHYA,
    LEADING_QKV,
    DiffusionAdapter,
    address_of,
    flat,
    is_beyond_clip_layers,
    is_unet_attention,
    stem_of,
)
from regraft.adapters.layouts import NetworkNames
from regraft.adapters.peft import PREFIX, PeftAdapter
from regraft.adapters.placement import Change, Placement
from regraft.checkpoint.diffusion import denoiser_of
from regraft.engine.digests import same_values
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.formats.peft_config import has_suffix
from regraft.models import roles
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
_VLLM_FUSED = ("gpt_oss", "gemma4", "qwen3_vl_moe", "qwen3_5_moe", "qwen3_omni_moe", "interns1_pro")
"""The types of model for which vLLM takes PEFT's factors on stacks of experts. For others it wants each expert's."""

_LOKR_CLASSES = ("Flux2Transformer2DModel", "ZImageTransformer2DModel")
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
    yield from _vllm_experts(placement)
    rank = max(adapter.ranks, default=0)
    if (limit := next((choice for choice in _VLLM_RANKS if choice >= rank), None)) is None:
        yield Objection(f"vLLM takes ranks up to {_VLLM_RANKS[-1]}, and this has {rank}.")
    elif limit > _VLLM_RANKS[0]:
        yield Objection(
            f"Rank {rank} is above vLLM's default limit. Start it with --max-lora-rank {limit}.", is_fault=False
        )


def _vllm_experts(placement: Placement) -> Iterator[Objection]:
    architecture, kind = placement.view.architecture, str(placement.view.checkpoint.config.get("model_type"))
    stacks = [name for name, change in placement.changes.items() if change.form.is_stack]
    apart = [name for name in (*placement.changes, *placement.on_disk) if roles.expert_of(name)]
    takes_stacks = kind.startswith(_VLLM_FUSED) and kind != "qwen3_5_moe_text"
    if misfits := apart if takes_stacks else stacks:
        request = "" if takes_stacks else ", and the request says is_3d_lora_weight"
        yield Objection(
            f"For this model vLLM refuses a LoRA on {'separate' if takes_stacks else 'fused'} experts, unless it is "
            f"started with --enable-mixed-moe-lora-format{request}: {wording.listing(misfits, 2)}."
        )
    owners = set(map(owner_of, stacks))
    layers = {expert.experts for expert in map(roles.expert_of, apart) if expert}
    lacking = [name for name in architecture.expert_stacks if owner_of(name) in owners and name not in stacks]
    lacking += [
        key
        for key in placement.view.checkpoint.tensors
        if (expert := roles.expert_of(key))
        and expert.experts in layers
        and key.endswith(".weight")
        and key not in apart
    ]
    if lacking:
        yield Objection(
            "vLLM needs factors on every projection of every expert in a layer, or on none, and these have none: "
            f"{wording.listing(sorted(lacking), 2)}."
        )
    changes = placement.changes
    if turned := [name for name in stacks if changes[name].form.is_transposed != architecture.is_transposed(name)]:
        yield Objection(
            "vLLM misreads factors on experts as older versions of PEFT laid them out, with inputs and "
            f"outputs exchanged: {wording.listing(turned, 2)}."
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
    if stacks := [name for name, change in placement.changes.items() if change.form.is_stack]:
        yield Objection(
            f"llama.cpp's converter exits on fused experts, which `adapter convert --to gguf` writes: "
            f"{wording.listing(stacks, 2)}."
        )
    if any(config.unmergeable()):
        yield Objection("llama.cpp would take this for a plain LoRA, which it is not.")


def _diffusers(adapter: DiffusionAdapter, placement: Placement) -> Iterator[Objection]:
    kinds = {kind: [stem for stem, module in adapter.modules.items() if module.kind == kind] for kind in _KINDS}
    magnitudes = [stem for stem, factors in adapter.factors.items() if factors.magnitude]
    networks = placement.view.architecture.networks
    denoiser = _denoiser_names(placement)
    # It loads the norms that a control LoRA stores under their own names.
    replaced = [key for key in adapter.whole if adapter.spellings[owner_of(key)].endswith(".set_weight")]
    takes_lokr = not kinds["LoKr"] or (denoiser is not None and denoiser.config.get("_class_name") in _LOKR_CLASSES)
    unmapped = _unmapped(adapter, denoiser) if denoiser else []
    dropped = {
        "has no loader for a LoKr on this model": [] if takes_lokr else kinds["LoKr"],
        "refuses a file with embeddings in it, which `adapter convert` leaves out": [
            key for key in adapter.tensors if key.startswith("bundle_emb.")
        ],
        "has no loader for a LoHa": kinds["LoHa"],
        "has no loader for a Tucker core": kinds["Tucker LoCon"],
        "discards a DoRA's dora_scale": magnitudes if adapter.dialect != DIFFUSERS else [],
        "drops or refuses whole changes, as to norms and biases": [*adapter.differences, *replaced],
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
        "cannot map these names to the model, which `adapter convert --to diffusers` avoids": unmapped,
    }
    for reason, names in dropped.items():
        if names:
            yield Objection(f"diffusers {reason}: {wording.listing(names, 2)}.")
    if adapter.network_alpha and not (denoiser and "MiniMaxH3" in str(denoiser.config.get("_class_name"))):
        yield Objection("diffusers ignores the alpha in the header for this model. `adapter convert` folds it in.")


def _denoiser_names(placement: Placement) -> NetworkNames | None:
    denoiser = denoiser_of(placement.view.architecture.networks)
    return denoiser and NetworkNames(placement.view, denoiser)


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


def _unmapped(adapter: DiffusionAdapter, names: NetworkNames) -> list[str]:
    """The stems that diffusers' own converter, when it is asked, puts nowhere in the model."""

    def is_converted(stem: str) -> bool:
        dialect, network, module = address_of(stem)
        is_direct = dialect == DIFFUSERS and not stem.startswith(PREFIX) and f"{module}.weight" in names.in_diffusers
        return network in ("denoiser", names.network.name) and not is_direct

    stems = [stem for stem, module in adapter.modules.items() if module.kind == "LoRA" and is_converted(stem)]
    if not stems:
        return []
    keys = adapter.keys_of([*stems, *map(owner_of, adapter.whole)])
    # One key that a converter does not know makes it fail, and then each module is asked about alone.
    targets = [*lora_targets(_joined(keys.values()), names.config).items()] or [
        target for module_keys in keys.values() for target in lora_targets(module_keys, names.config).items()
    ]
    networks = [NetworkNames(names.view, one) for one in names.view.architecture.networks if one.duty == "other"]
    layers = {f"{one.network.name}.{owner_of(name)}" for one in (names, *networks) for name in one.in_diffusers}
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
    if biases := [stem for stem in factors if factors[stem].bias and not _is_bfl_control(adapter)]:
        yield Objection(f"ComfyUI silently ignores the LoRA bias of {wording.listing(biases, 2)}.")
    names = _denoiser_names(placement)
    on_denoiser = [stem for stem in adapter.stems if address_of(stem).network in ("denoiser", "unet", "transformer")]
    skipped = [stem for stem in adapter.stems if stem not in on_denoiser and not _comfyui_knows_encoders(stem)]
    if names and (names.is_flux or names.network.name == "unet"):
        skipped += _skipped_by_comfyui(adapter, names, on_denoiser)
    elif names:
        known = _stems_in(names, KOHYA, COMFYUI)
        unknown = [stem for stem in on_denoiser if stem not in known]
        # kohya's names are ComfyUI's own flattened, which it does only for weights.
        skipped += [stem for stem in unknown if known and stem.startswith("lora_unet_")]
        if any(not stem.startswith(("lora_unet_", "diffusion_model.")) for stem in unknown):
            yield Objection("regraft cannot tell whether ComfyUI knows these names for this family.", is_fault=False)
    if skipped:
        yield Objection(
            f"ComfyUI does not know these names, and skips them: {wording.listing(skipped, 2)}. "
            "`adapter convert --to comfyui` writes those that it does."
        )


def _comfyui_knows_encoders(stem: str) -> bool:
    dialect, _, module = address_of(stem)
    if dialect == DIFFUSERS:
        return module.startswith("text_model.encoder.layers.") and not is_beyond_clip_layers(module)
    return dialect == COMFYUI or not is_beyond_clip_layers(module)


def _stems_in(names: NetworkNames, *dialects: str) -> set[str | None]:
    """The stems that regraft writes, which are those that ComfyUI derives from the names of its weights."""
    tensors = ((dialect, tensor) for dialect in dialects for tensor in names.originals)
    return {stem_of(dialect, names.network, tensor, has_one_encoder=False) for dialect, tensor in tensors}


def _skipped_by_comfyui(adapter: DiffusionAdapter, names: NetworkNames, stems: list[str]) -> list[str]:
    """For a UNet or Flux, ComfyUI also maps diffusers' names, after some prefixes."""
    known, spellings = _stems_in(names, KOHYA, COMFYUI), adapter.spellings
    if _is_bfl_control(adapter):
        return []
    # It converts XLabs' names only in a file that has them for the last block of each kind.
    xlabs = [stem for stem in stems if names.is_flux and ".processor." in spellings[stem]]
    if xlabs and f"diffusion_model.single_blocks.37{LEADING_QKV}" not in xlabs:
        return xlabs
    unknown = [stem for stem in stems if stem not in known and not stem.endswith(LEADING_QKV)]
    if not unknown:
        return []
    dotted, flattened = ("transformer.", "lora_transformer_") if names.is_flux else ("unet.", "lora_unet_")
    for module in map(owner_of, names.in_diffusers):
        known |= {module, dotted + module, flattened + flat(module), f"lycoris_{flat(module)}"}
    # In a UNet it has the attention layers only under the names that diffusers used before PEFT.
    if not names.is_flux:
        known -= {stem for stem in unknown if ".to_" in stem and ".processor." not in spellings[stem]}
    return [stem for stem in unknown if stem not in known]


def _is_bfl_control(adapter: DiffusionAdapter) -> bool:
    """ComfyUI tells the control LoRAs of Black Forest Labs by these keys, and converts all of such a file."""
    return {"img_in.lora_A.weight", "single_blocks.0.norm.key_norm.scale"} <= adapter.tensors.keys()
