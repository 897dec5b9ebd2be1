"""`adapter convert`: an adapter is placed on its base, and written from there in another format."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

from regraft import wording
from regraft.adapters.adapted import Scaled, Shifted
from regraft.adapters.adapter import Adapter, AdapterFiles, Factors, plan_folder
from regraft.adapters.binding import bind_to
from regraft.adapters.diffusion import COMFYUI, DIFFUSERS, KOHYA, TEXT_MODEL, address_of, write_diffusion
from regraft.adapters.merge import best_placement, require_own_base
from regraft.adapters.peft import PEFT, config_at_scale_one, write_peft
from regraft.adapters.placement import Change, Placement
from regraft.adapters.stems import require_nameable, under_stems
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.folders import ADAPTER_CONFIG
from regraft.engine.job import stored_in
from regraft.engine.writer import Plan
from regraft.errors import RegraftError, refuse_if
from regraft.formats.jsonfiles import dump_json
from regraft.formats.receipt import Entry
from regraft.formats.sidecar import Sidecar
from regraft.lora.results import ConvertResult
from regraft.tensors.derived import cast, part_of
from regraft.tensors.names import owner_of
from regraft.tensors.value import Value
from regraft.workspace import Workspace


@dataclass(frozen=True)
class Conversion:
    """What a writer is given. It adds its messages to the workspace, and refuses what its format cannot hold."""

    work: Workspace
    adapter: Adapter
    placement: Placement
    dtype: str | None
    summary: str
    """The first line of a refusal."""


def convert_adapter(work: Workspace, base: Checkpoint, adapter: Adapter, to: str, dtype: str | None) -> ConvertResult:
    summary = f"{adapter.label} cannot be converted to {to}"
    refuse_if(adapter.unmergeable(), summary)
    placement = best_placement(work.runner, work.classes, base, adapter)
    refuse_if(placement.problems, summary)
    work.warnings += require_own_base(work.runner, work.classes, adapter, placement, summary, any_base=work.any_base)
    if adapter.sidecar.patch:
        work.warnings.append("The exact patch holds only for the original files, so the output has none.")
    plan = WRITERS[to](Conversion(work, adapter, placement, dtype, summary))
    work.require_memory_to_write(f"Converting {adapter.label}", plan)
    result = ConvertResult(
        base=base.label,
        adapter=adapter.label,
        output=work.target.label,
        dry_run=work.dry_run,
        source_format=adapter.dialect,
        format=to,
        files=list(plan.weights),
        modules=len(placement.changes) + len(placement.on_disk),
        size=plan.nbytes,
        notes=placement.notes,
    )
    return work.publish(plan, list(_account(adapter, placement, plan)), result, {"to": to, "dtype": dtype})


def at_scale_one(change: Change, name: str, dtype: str | None) -> Factors:
    """The factors with their scale folded into B. Without `dtype`, what needs no arithmetic keeps its own."""
    factors = change.factors

    def scaled(value: Value) -> Value:
        return Scaled.of(value, change.scale, name, dtype or (value.spec.dtype if change.scale == 1 else "float32"))

    a = cast(factors.a, dtype or factors.a.spec.dtype, name)
    return replace(factors, a=a, b=scaled(factors.b), bias=factors.bias and scaled(factors.bias), product=None)


def _to_dialect(dialect: str, conversion: Conversion) -> Plan:
    return _bound(conversion, write_diffusion(dialect, *_under_stems(conversion, dialect), like=[conversion.adapter]))


def _to_gguf(conversion: Conversion) -> Plan:
    from regraft.exporting.gguf.lora import plan_gguf_lora

    changes = conversion.placement.changes | conversion.placement.on_disk
    factors = {name: at_scale_one(change, name, conversion.dtype) for name, change in changes.items()}
    return plan_gguf_lora(conversion.work, conversion.adapter, conversion.placement, factors, conversion.summary)


def _to_peft(conversion: Conversion) -> Plan:
    """PEFT wraps one network. An adapter for several becomes a folder for each."""
    view = conversion.placement.view
    if not view.architecture.networks or conversion.adapter.dialect == PEFT:
        raise RegraftError(f"{conversion.adapter.label} is a PEFT adapter already. `adapter resize` rewrites one.")
    # transformers has dropped CLIP's `text_model.` from its modules, unless the encoder has a projection.
    projected = {
        network.name
        for network in view.architecture.networks
        if network.duty == "second clip" or f"{network.prefix}text_projection.weight" in view.tensors
    }
    networks: defaultdict[str, dict[str, Factors]] = defaultdict(dict)
    for stem, factors in _under_stems(conversion, DIFFUSERS)[0].items():
        _, network, module = address_of(stem)
        networks[network][module if network in projected else module.removeprefix(TEXT_MODEL)] = factors
    saved = {network: write_peft(modules, {}, {}, _peft_config(modules)) for network, modules in networks.items()}
    if len(saved) == 1:
        return _bound(conversion, *saved.values())
    _refuse_left_over(conversion, [*conversion.adapter.extra, *conversion.adapter.components])
    conversion.work.notes.append(f"PEFT wraps one network, so there is an adapter for each: {wording.listing(saved)}.")
    weights = {f"{folder}/{files.file}": files.tensors for folder, files in saved.items()}
    return Plan(weights, {f"{folder}/{ADAPTER_CONFIG}": dump_json(files.config) for folder, files in saved.items()})


def _under_stems(conversion: Conversion, dialect: str) -> tuple[dict[str, Factors], dict[str, Value], dict[str, Value]]:
    """The adapter's factors, differences and replacements, as a dialect names and shapes them."""
    placement, view = conversion.placement, conversion.placement.view
    require_nameable(view, dialect)
    factors = {name: at_scale_one(change, name, conversion.dtype) for name, change in placement.changes.items()}
    differences = dict(placement.differences)
    if dialect != DIFFUSERS:  # Only PEFT's formats have a LoRA bias. It is a plain change to the layer's bias.
        for name, module in factors.items():
            if module.bias:
                bias = f"{owner_of(name)}.bias"
                total = differences.get(bias)
                differences[bias] = Shifted(total.spec, bias, total, module.bias, 1.0) if total else module.bias
                factors[name] = replace(module, bias=None)
    named, named_differences, nameless = under_stems(view, dialect, factors, differences)
    _, whole, nameless_whole = under_stems(view, dialect, {}, placement.replacements, are_replacements=True)
    left_over = [*nameless, *nameless_whole, *(key for key in whole if key.endswith(".bias"))]
    if dialect == DIFFUSERS:
        left_over += [*differences, *placement.replacements]
    _refuse_left_over(conversion, left_over)
    refuse_if(_beyond(dialect, named), conversion.summary)
    return {stem: _with_magnitude_for(dialect, module) for stem, module in named.items()}, named_differences, whole


def _peft_config(modules: Mapping[str, Factors]) -> dict[str, object]:
    ranks = {name: module.rank for name, module in modules.items()}
    return config_at_scale_one(ranks) | {
        "target_modules": "|".join(map(re.escape, modules)),
        "use_dora": any(module.magnitude for module in modules.values()),
        "lora_bias": any(module.bias for module in modules.values()),
    }


def _beyond(dialect: str, factors: Mapping[str, Factors]) -> Iterator[str]:
    """What a dialect's loaders could not read."""
    yield from (f"{stem} is a LoRA on an embedding." for stem, module in factors.items() if module.for_embedding)
    if dialect == DIFFUSERS:
        if by_input := [stem for stem, module in factors.items() if module.magnitude_by_input]:
            yield f"{wording.listing(by_input, 2)} have a DoRA's norms by input, and PEFT's are by output."
        forms = {(address_of(stem).network, not module.magnitude, not module.bias) for stem, module in factors.items()}
        if len(forms) > len({network for network, _, _ in forms}):
            yield "Only some modules have a magnitude or a bias, and PEFT wants one on all or on none."


def _with_magnitude_for(dialect: str, factors: Factors) -> Factors:
    if factors.magnitude is None:
        return factors
    count, kernel = factors.magnitude.spec.numel, factors.b.spec.shape[2:]
    if dialect == DIFFUSERS:
        shape = (1, count, *kernel) if kernel else (count,)
    else:
        shape = (1, count, *kernel) if factors.magnitude_by_input else (count, 1, *kernel)
    return replace(factors, magnitude=part_of(factors.magnitude, 0, shape))


def _refuse_left_over(conversion: Conversion, names: list[str]) -> None:
    if names := list(dict.fromkeys([*names, *conversion.placement.token_rows, *conversion.placement.additions])):
        problem = (
            f"That format has no place for its change to {wording.listing(names, 3)}. `regraft apply` merges all of "
            "it, and `adapter resize --portable` keeps only the linear layers."
        )
        refuse_if([problem], conversion.summary)


def _bound(conversion: Conversion, saved: AdapterFiles) -> Plan:
    """A bound adapter stays bound. One that was not has only been seen to fit, which proves nothing."""
    adapter, view = conversion.adapter, conversion.placement.view
    binding = bind_to(conversion.work.runner, view) if adapter.sidecar.base else None
    sidecar = Sidecar(base=binding, config=adapter.sidecar.config)
    return plan_folder(saved, sidecar, files=adapter.files, extra=adapter.extra, components=adapter.components)


def _account(adapter: Adapter, placement: Placement, plan: Plan) -> Iterator[Entry]:
    """An entry for each tensor of the output. The workspace checks that those read all of the adapter's."""
    yield from (Entry(tensor=name, action="converted") for tensors in plan.by_name for name in tensors)
    for name, reason in placement.unused.items():
        stored = stored_in(adapter.whole.get(name) or adapter.factors[name])
        yield from (Entry(tensor=part.name, action="dropped", reason=reason) for part in stored)
    for name in adapter.corrections:
        yield Entry(tensor=name, action="dropped", reason="the patch holds only for the original files")


WRITERS: dict[str, Callable[[Conversion], Plan]] = {
    PEFT: _to_peft,
    "gguf": _to_gguf,
    **{dialect: partial(_to_dialect, dialect) for dialect in (DIFFUSERS, KOHYA, COMFYUI)},
}
