"""The planner behind `adapter combine` and `adapter resize`: a weighted sum of adapters, as a new adapter."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

from regraft import wording
from regraft.adapters.adapted import Orientation
from regraft.adapters.adapter import Adapter, AdapterFiles, Factors, Term, plan_folder, unwrapped
from regraft.adapters.binding import config_edits
from regraft.adapters.diffusion import DiffusionAdapter, naming_clashes, write_diffusion
from regraft.adapters.peft import BASE_NAME, PeftAdapter, config_at_scale_one, read_peft, write_peft
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.folders import ADAPTER_CONFIG
from regraft.engine.digests import same_values
from regraft.engine.job import Job, stored_in
from regraft.engine.runner import Runner
from regraft.errors import refuse_if
from regraft.fitting.results import FitReport
from regraft.formats.jsonfiles import Json, dump_json
from regraft.formats.peft_config import NO_TARGETS, TASK_HEADS, PeftConfig, has_suffix
from regraft.formats.receipt import Entry
from regraft.formats.sidecar import Sidecar
from regraft.lora.algebra import balanced, decompose, squared_distance, with_doubles
from regraft.lora.combined_files import combined_files
from regraft.lora.lowrank import LowRank
from regraft.lora.results import ModuleRank, RewriteResult
from regraft.models.roles import is_named_as_token_head
from regraft.tensors.derived import Computed, rounded, spill
from regraft.tensors.names import without_wrappers
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value
from regraft.workspace import Workspace

_PORTABLE = "left out by --portable"


@dataclass(frozen=True)
class Cut:
    rank: int | None
    energy: float | None
    dtype: str


@dataclass(frozen=True)
class AdapterFit:
    """What improves on a sum of adapters."""

    run: Callable[[Adapter, int], tuple[dict[str, Factors], dict[str, Value], FitReport]]
    """It takes the sum and the highest rank, and returns new factors and new whole tensors for some modules."""
    options: Json


@dataclass(frozen=True)
class SummedFactors:
    parts: dict[int, tuple[Value, Value]]
    energy: float
    residual: float


@dataclass(frozen=True)
class Summands:
    """The weighted inputs: each module's terms, and the sums of the tensors that are stored whole."""

    terms: dict[str, list[Term]]
    whole: dict[str, Value]
    token_rows: dict[str, Value]
    differences: dict[str, Value]
    extra: dict[str, Value]
    components: dict[str, Value]

    @property
    def carried(self) -> list[str]:
        return [*self.whole, *self.token_rows, *self.differences, *self.extra, *self.components]


def combine_adapters(
    work: Workspace,
    command: Literal["adapter combine", "adapter resize"],
    adapters: Sequence[Adapter],
    weights: list[float],
    cut: Cut,
    *,
    portable: bool = False,
    fit: AdapterFit | None = None,
) -> RewriteResult:
    work.describe_inputs()  # A value that is not finite is named before it breaks a decomposition.
    summands = gather(work.runner, adapters, weights, f"{command} cannot go ahead", cut.dtype)
    summands, left_out = portable_part(summands, has_heads=bool(_configs(adapters))) if portable else (summands, [])
    if not (summands.terms or summands.whole or summands.token_rows or summands.differences):
        refuse_if(["It has no linear layers, so --portable leaves nothing."], f"{command} cannot go ahead")
    if fit and not _configs(adapters):
        refuse_if(["Only PEFT adapters of models that take text can be fitted."], f"{command} cannot go ahead")
    files = {} if left_out else combined_files(work, adapters, weights, f"{command} cannot go ahead")
    sidecar = _sidecar(adapters, summands, is_complete=not left_out)
    sums, report = _add(work, summands.terms, cut, {}), None
    if fit:
        start = _in_memory(_saved(adapters, summands, _changes(summands.terms, sums, at_one_rank=False), cut, False))
        # With its binding, a QLoRA is fitted on the rounded base that it will be applied to.
        start = replace(start, sidecar=Sidecar(base=sidecar.base).describing(start.config_file, []))
        fitted, whole, report = fit.run(start, cut.rank or max(start.ranks, default=1))
        sums, summands = _add(work, summands.terms, cut, fitted), replace(summands, whole=summands.whole | whole)
    changes = _changes(summands.terms, sums, at_one_rank=portable)
    saved = _saved(adapters, summands, changes, cut, portable)
    plan = plan_folder(
        saved,
        sidecar,
        files=files,
        extra=summands.extra,
        components=summands.components,
    )
    modules = [ModuleRank(name=path, rank=changes[path].rank, error=_relative_error([sums[path]])) for path in sums]
    result = RewriteResult(
        command=command,
        adapters=[adapter.label for adapter in adapters],
        weights=weights,
        output=work.target.label,
        file=None if saved.config else saved.file,
        dry_run=work.dry_run,
        size=plan.nbytes,
        error=_relative_error(list(sums.values())),
        worst_error=max((module.error for module in modules), default=0.0),
        modules=modules,
        carried=summands.carried,
        left_out=left_out,
        fit=report,
        warnings=list(_warnings(adapters, left_out)),
    )
    options = {"weights": weights, "rank": cut.rank, "energy": cut.energy, "portable": portable, "dtype": cut.dtype}
    if fit:
        options |= fit.options
    return work.publish(plan, list(_account(adapters, summands, left_out)), result, options)


def gather(runner: Runner, adapters: Sequence[Adapter], weights: Sequence[float], summary: str, dtype: str) -> Summands:
    if len(dialects := sorted({adapter.dialect for adapter in adapters})) > 1:
        problem = f"They are in different dialects ({wording.listing(dialects)}). `adapter convert` brings them to one."
        refuse_if([problem], summary)
    terms: dict[str, list[Term]] = {}
    for adapter, weight in zip(adapters, weights, strict=True):
        readable, problems = adapter.terms()
        problems = [*adapter.unmergeable(), *problems]
        if adapter.is_dora:
            problems.insert(0, f"A DoRA's change depends on its base. Use `regraft extract BASE BASE+{adapter.label}`.")
        refuse_if((f"{adapter.label}: {problem}" for problem in problems or config_edits(adapter)), summary)
        for path, term in readable.items():
            terms.setdefault(path, []).append(replace(term, scale=weight * term.scale))
    problems = list(_clashes(adapters, terms))

    def summed(tensors: list[Mapping[str, Value]]) -> dict[str, Value]:
        sums = {name: _replacement(runner, name, parts, terms) for name, parts in _by_name(tensors, weights).items()}
        problems.extend(value for value in sums.values() if isinstance(value, str))
        return {name: value for name, value in sums.items() if isinstance(value, Value)}

    differences = _by_name([adapter.differences for adapter in adapters], weights)
    summands = Summands(
        terms,
        whole=summed([{unwrapped(key): value for key, value in adapter.whole.items()} for adapter in adapters]),
        token_rows=summed([adapter.token_rows for adapter in adapters]),
        differences={name: _weighted(name, parts, dtype) for name, parts in differences.items()},
        extra=summed([adapter.extra for adapter in adapters]),
        components=summed([adapter.components for adapter in adapters]),
    )
    refuse_if(problems, summary)
    return summands


def portable_part(summands: Summands, *, has_heads: bool) -> tuple[Summands, list[str]]:
    """The linear layers, and the names of the rest. Without the base, a head is known only by its name."""
    kept = {
        path: terms
        for path, terms in summands.terms.items()
        if len(terms[0].shape) == 2
        and not (terms[0].factors.for_embedding or terms[0].parameters)
        and not (has_heads and (is_named_as_token_head(path) or has_suffix(path, ("lm_head", "classifier", "score"))))
    }
    left_out = [*(path for path in summands.terms if path not in kept), *summands.carried]
    left_out += [f"{path}.lora_B.bias" for path, terms in kept.items() if terms[0].factors.bias]
    return Summands(kept, {}, {}, {}, {}, {}), left_out


def add_terms(
    reader: Reader, name: str, terms: tuple[Term, ...], cut: Cut, scratch: Path, fitted: Factors | None
) -> SummedFactors:
    """The sum of products is the product of the factors set side by side, so it is exact.

    `fitted` factors are kept in its place, and measured against it.
    """

    def wide(value: Value) -> Tensor:
        return with_doubles(reader.whole(value))

    parts: dict[int, tuple[Value, Value]] = {}
    energy = residual = 0.0
    for expert in range(terms[0].experts):
        pairs = [
            Orientation.PLAIN.unpack(wide(term.factors.a), wide(term.factors.b), term.experts, expert) for term in terms
        ]
        left = torch.cat([b.double() * term.scale for (b, _), term in zip(pairs, terms, strict=True)], dim=1)
        exact = left, torch.cat([a.double() for _, a in pairs])
        energies = decompose(*exact)[1].square()
        rank = cut.rank or (_rank_keeping(energies, cut.energy) if cut.energy else None)
        if any(term.factors.product for term in terms):  # The factors of a LoHa or LoKr may be wider than the matrix.
            rank = min(rank or len(energies), len(energies))
        if fitted:
            kept = wide(fitted.b), wide(fitted.a)
        else:
            kept = exact if rank is None or rank >= left.shape[1] else balanced(*exact, rank)
        b, a = (rounded(factor, getattr(torch, cut.dtype), name) for factor in kept)
        parts[expert] = spill(scratch, b), spill(scratch, a)
        energy += float(energies.sum())
        residual += squared_distance(exact, (b, a))
    return SummedFactors(parts, energy, residual)


def weighted_sum(tensors: list[Tensor], weights: tuple[float, ...], dtype: str, name: str) -> Tensor:
    terms = [weight * with_doubles(tensor).double() for weight, tensor in zip(weights, tensors, strict=True)]
    return rounded(torch.stack(terms).sum(0), getattr(torch, dtype), name)


def _rank_keeping(energies: Tensor, share: float) -> int:
    return min(int((energies.cumsum(0) < share * energies.sum() * (1 - 1e-12)).sum()) + 1, len(energies))


def _relative_error(sums: Sequence[SummedFactors]) -> float:
    energy = sum(part.energy for part in sums)
    return math.sqrt(sum(part.residual for part in sums) / energy) if energy else 0.0


def _add(
    work: Workspace, terms: Mapping[str, list[Term]], cut: Cut, fitted: Mapping[str, Factors]
) -> dict[str, SummedFactors]:
    jobs = {}
    for path, module in terms.items():
        size = sum(term.factors.a.spec.numel + term.factors.b.spec.numel for term in module)
        # It holds the factors, and some six copies of them in fp64.
        jobs[path] = Job(add_terms, (path, tuple(module), cut, work.scratch, fitted.get(path)), 4 * size, 52 * size)
    work.require_memory("Adding the factors", max((job.need for job in jobs.values()), default=0))
    return work.runner.run_keyed("Adding", jobs)


def _changes(
    terms: Mapping[str, list[Term]], sums: Mapping[str, SummedFactors], *, at_one_rank: bool
) -> dict[str, LowRank]:
    changes = {}
    for path, module in terms.items():
        shape = max((term.shape for term in module), key=len)  # Some formats flatten a convolution's kernel.
        changes[path] = LowRank(
            Orientation.EXPERTS if module[0].experts > 1 else Orientation.PLAIN, shape, sums[path].parts
        )
    # PEFT's keys cannot tell one module's parameters apart, so those share a rank.
    groups = {path: "" if at_one_rank else unwrapped(path) for path in changes}
    shared: Counter[str] = Counter()
    for path, change in changes.items():
        shared[groups[path]] = max(shared[groups[path]], change.rank)
    return {path: replace(change, least_rank=shared[groups[path]]) for path, change in changes.items()}


def _by_name(tensors: Sequence[Mapping[str, Value]], weights: Sequence[float]) -> dict[str, list[tuple[Value, float]]]:
    named: dict[str, list[tuple[Value, float]]] = {}
    for side, weight in zip(tensors, weights, strict=True):
        for name, value in side.items():
            named.setdefault(name, []).append((value, weight))
    return named


def _weighted(name: str, parts: Sequence[tuple[Value, float]], dtype: str) -> Value:
    values, weights = zip(*parts, strict=True)
    return Computed(values[0].spec.as_dtype(dtype), weighted_sum, values, (weights, dtype, name))


def _replacement(
    runner: Runner, name: str, parts: Sequence[tuple[Value, float]], terms: Mapping[str, object]
) -> Value | str:
    """The sum or the problem. Changes to whole tensors add up without the base only if their weights sum to 1."""
    (first, *others), total = (value for value, _ in parts), sum(weight for _, weight in parts)
    is_same = all(runner.run("Comparing", [Job(same_values, (first, other), other.spec.nbytes) for other in others]))
    # PEFT saves an adapted embedding's untouched weight beside its factors.
    is_copy = name.endswith(".weight") and name.removesuffix(".weight") in terms
    if is_same and (is_copy or math.isclose(total, 1)):
        return first
    if math.isclose(total, 1) and first.spec.is_float and all(other.spec.shape == first.spec.shape for other in others):
        return _weighted(name, parts, first.spec.dtype)
    return (
        f"{name} is stored whole, so it can be combined only under weights that sum to 1 (here {total:g}), and in one "
        "shape. `adapter resize --portable` leaves it out."
    )


def _configs(adapters: Sequence[Adapter]) -> list[PeftConfig]:
    return [adapter.config for adapter in adapters if isinstance(adapter, PeftAdapter)]


def _clashes(adapters: Sequence[Adapter], terms: Mapping[str, list[Term]]) -> Iterator[str]:
    configs = _configs(adapters)
    yield from naming_clashes([adapter for adapter in adapters if isinstance(adapter, DiffusionAdapter)])
    for path, module in terms.items():
        if len({(term.experts, term.factors.matrix, term.factors.for_embedding) for term in module}) > 1:
            yield f"{path} has another shape in each adapter, so they are for different bases."
        elif len({term.parameters for term in module}) > 1:
            yield f"The adapters target different parameters of {unwrapped(path)}."
        elif any(config.saves(unwrapped(path)) for config in configs):
            yield f"One adapter stores {path} whole and another gives it a LoRA."
    for name, parts in _by_name([adapter.differences for adapter in adapters], [1] * len(adapters)).items():
        if len({value.spec.shape for value, _ in parts}) > 1:
            yield f"{name} has another shape in each adapter, so they are for different bases."
    bound = [adapter for adapter in adapters if adapter.sidecar.base]
    for other in bound[1:]:
        if differing := _differing_bases(bound[0], other):
            names = wording.listing(differing, 2)
            yield f"{bound[0].label} and {other.label} are bound to bases that differ in {names}."
    for field in ("task_type", "trainable_token_indices"):
        if len({str(getattr(config, field)) for config in configs if getattr(config, field)}) > 1:
            yield f"Their {field} differs."
    if len({config.transposes_every_stack for config in configs if config.target_parameters}) > 1:
        yield (
            "Only some are from a PEFT before 0.19, which laid out a LoRA on experts another way. "
            "`regraft extract BASE BASE+ADAPTER` gives those today's layout."
        )


def _differing_bases(first: Adapter, second: Adapter) -> list[str]:
    """The tensors that both fingerprints list, that neither adapter replaces, and that differ."""
    replaced = {unwrapped(key) for adapter in (first, second) for key in adapter.whole}
    ours, theirs = (
        [table.tensors for table in (binding.fingerprint, binding.origin) if table]
        for binding in (first.sidecar.base, second.sidecar.base)
        if binding
    )
    choices = (
        [name for name in a if name in b and a[name] != b[name] and name not in replaced]
        if a.keys() & b.keys()
        else [*a]
        for a in ours
        for b in theirs
    )
    return min(choices, key=len)


def _warnings(adapters: Sequence[Adapter], left_out: list[str]) -> Iterator[str]:
    named = {config.base_model_name_or_path for config in _configs(adapters)} - {None}
    versions = {str(adapter.settings.get("ss_base_model_version", "")) for adapter in adapters} - {""}
    if len({re.split(r"[^a-z]", version)[0] for version in versions}) > 1:  # Trainers differ on all but its start.
        named |= versions
    if len(named) > 1 and not all(adapter.sidecar.base for adapter in adapters):
        bases = wording.listing(sorted(map(str, named)))
        yield f"The adapters name different bases: {bases}. Make sure that those are the same model."
    if any(adapter.sidecar.patch for adapter in adapters):
        yield "The exact patch holds only for the original factors, so the output has none."
    if left_out:
        names = wording.kinds(left_out)
        yield f"--portable left out {wording.count(len(left_out), 'tensor')}: {names}."


def _account(adapters: Sequence[Adapter], summands: Summands, left_out: list[str]) -> Iterator[Entry]:
    """One entry for each module and whole tensor, with the stored tensors that went into it."""
    sources: dict[str, dict[str, None]] = {}
    for adapter in adapters:
        whole = {unwrapped(key): value for key, value in adapter.whole.items()}
        for named in (adapter.factors, whole, adapter.token_rows, adapter.differences):
            for name, content in named.items():
                stored = (without_wrappers(part.name) for part in stored_in(content))
                sources.setdefault(name, {}).update(dict.fromkeys(stored))
    actions = dict.fromkeys(summands.terms, "factored") | dict.fromkeys(summands.carried, "carried")
    for name, action in (actions | dict.fromkeys(left_out, "dropped")).items():
        reason = _PORTABLE if action == "dropped" else None
        yield Entry(tensor=name, action=action, reason=reason, sources=list(sources.get(name, ())) or None)
    for name in dict.fromkeys(name for adapter in adapters for name in adapter.corrections if name not in actions):
        yield Entry(tensor=name, action="dropped", reason="the patch holds only for the original factors")


def _saved(
    adapters: Sequence[Adapter], summands: Summands, changes: Mapping[str, LowRank], cut: Cut, portable: bool
) -> AdapterFiles:
    configs, terms = _configs(adapters), summands.terms
    has_bias = not portable and any(term.factors.bias for module in terms.values() for term in module)
    factors: dict[str, Factors] = {}
    for path, change in changes.items():
        factors[path] = change.factors(for_embedding=terms[path][0].factors.for_embedding)
        if has_bias:
            factors[path] = replace(factors[path], bias=_bias(path, terms[path]))
    if not configs:
        return write_diffusion(adapters[0].dialect, factors, summands.differences, summands.whole, like=adapters)
    config = _config(configs, terms, changes, portable)
    if not portable:
        config |= _whole_settings(configs, has_bias=has_bias, was_cut=bool(cut.rank or cut.energy))
    return write_peft(factors, summands.whole, summands.token_rows, config)


def _in_memory(saved: AdapterFiles) -> Adapter:
    return read_peft(Checkpoint("the combined adapter", saved.tensors, {ADAPTER_CONFIG: dump_json(saved.config)}, ()))


def _bias(path: str, terms: Sequence[Term]) -> Value:
    """PEFT wants a bias on every module or on none."""
    if not (parts := [(term.factors.bias, term.scale) for term in terms if term.factors.bias]):
        refuse_if([f"Only some give {path} a LoRA bias."], "The adapters cannot be combined")
    return _weighted(path, parts, "float32")


def _first(configs: Sequence[PeftConfig], field: str) -> object:
    return next((getattr(config, field) for config in configs if getattr(config, field)), None)


def _config(
    configs: Sequence[PeftConfig], terms: Mapping[str, list[Term]], changes: Mapping[str, LowRank], portable: bool
) -> Json:
    stacks = {unwrapped(path): change.rank for path, change in changes.items() if terms[path][0].parameters}
    layers = {path: change.rank for path, change in changes.items() if not terms[path][0].parameters}
    task = _first(configs, "task_type")
    is_transposed = any((config.model_extra or {}).get("fan_in_fan_out") for config in configs)
    config = config_at_scale_one(layers, stacks) | {
        **{field: _first(configs, field) for field in (BASE_NAME, "revision", "auto_mapping")},
        "task_type": None if portable and task in TASK_HEADS else task,
        "lora_dropout": 0.0 if stacks else configs[0].lora_dropout,
        "target_modules": list(layers) or ([] if stacks else NO_TARGETS),
        "target_parameters": sorted({name for module in terms.values() for name in module[0].parameters}) or None,
        "fan_in_fan_out": is_transposed and not stacks,
    }
    # The factors keep their layout, and only the version says which one that is.
    if stacks and (old := [one for one in configs if one.target_parameters and one.transposes_every_stack]):
        config["peft_version"] = old[0].peft_version
    return config


def _whole_settings(configs: Sequence[PeftConfig], *, has_bias: bool, was_cut: bool) -> Json:
    biases = {config.bias for config in configs} - {"none"}
    return {
        "modules_to_save": list(dict.fromkeys(name for config in configs for name in config.saved_by_name)) or None,
        "trainable_token_indices": _first(configs, "trainable_token_indices"),
        "bias": "none" if not biases else biases.pop() if len(configs) == 1 else "all",
        "lora_bias": has_bias,
        # Without it each side of a tie keeps the tensors that it is given, which is always right.
        "ensure_weight_tying": all(config.ensure_weight_tying for config in configs) and not was_cut,
    }


def _sidecar(adapters: Sequence[Adapter], summands: Summands, *, is_complete: bool) -> Sidecar:
    sidecars = [adapter.sidecar for adapter in adapters]
    return Sidecar(
        model_class=next((sidecar.model_class for sidecar in sidecars if sidecar.model_class), None),
        config=next((sidecar.config for sidecar in sidecars if sidecar.config and is_complete), None),
        overwrites=[name for name in summands.whole if any(name in sidecar.overwrites for sidecar in sidecars)],
        base=next((sidecar.base for sidecar in sidecars if sidecar.base), None),
    )
