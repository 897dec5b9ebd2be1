"""From aligned models and a recipe to the merged model, whose tensors are computed as they are read."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint, Unrounded
from regraft.checkpoint.config import with_dtype
from regraft.engine.digests import same_values
from regraft.engine.job import Job, seed_for
from regraft.formats.receipt import Entry
from regraft.merging import merged
from regraft.merging.alignment.align import Aligned
from regraft.merging.alignment.side_files import with_component_files
from regraft.merging.layout.parameters import TensorParameters, check_filters, resolve
from regraft.merging.layout.picks import Pick, Picker, Picks
from regraft.merging.layout.restack import restacked
from regraft.merging.layout.slices import MergeLayout, OutputTensor, lay_out
from regraft.merging.methods.averages import WeightedSum
from regraft.merging.methods.spectral import Spectral
from regraft.merging.recipes.problems import RecipeProblems
from regraft.merging.recipes.recipe import Recipe, RecipeSource
from regraft.merging.results import TensorPlan, TensorSource, Values
from regraft.tensors.hashing import is_finite
from regraft.tensors.names import split_component
from regraft.tensors.spec import DTYPES, DTypeRule, Spec
from regraft.tensors.value import Stored, Value
from regraft.workspace import Workspace

_NO_PARAMETERS: Values = {}


@dataclass(frozen=True)
class MergedModel:
    recipe: Recipe
    checkpoint: Checkpoint
    plans: list[TensorPlan]
    spared: list[str]
    """These tensors stayed wider than the dtype that was asked for."""
    account: list[Entry]
    named: list[Mapping[str, Value]]
    """It has the input tensors behind the account's entries, as `Workspace.publish` takes them."""
    origins: Mapping[str, tuple[Value, ...]]
    """For each tensor, the weights that it is an update to: the base's, or else those of each model."""
    dtype_notes: tuple[str, ...]
    """Those of the checkpoint's notes that are about the output's dtypes."""

    @property
    def dtype(self) -> str:
        return self.checkpoint.dtype

    @property
    def unrounded(self) -> Checkpoint:
        """The checkpoint as it is before its tensors are rounded to 16 bits."""
        tensors, unrounded = dict(self.checkpoint.tensors), {}
        for name, value in tensors.items():
            if isinstance(value, merged.Merged) and value.spec.itemsize < 4:
                tensors[name] = replace(value, spec=value.spec.as_dtype("float32"))
                unrounded[name] = Unrounded(value.spec.dtype, self.origins.get(name, ()))
        notes = tuple(note for note in self.checkpoint.notes if note not in self.dtype_notes)
        return replace(self.checkpoint, tensors=tensors, unrounded=unrounded, notes=notes)

    def with_fitted(self, fitted: Mapping[str, Value]) -> "MergedModel":
        """The merge with these tensors in place of its own, and with plans and an account that say so."""
        plans = [plan.model_copy(update={"action": "fitted"}) if plan.name in fitted else plan for plan in self.plans]
        # After slices, a dropped tensor of an input may have the name of one in the output.
        account = [
            entry.model_copy(update={"action": "fitted"})
            if entry.tensor in fitted and entry.action != "dropped"
            else entry
            for entry in self.account
        ]
        checkpoint = replace(self.checkpoint, tensors={**self.checkpoint.tensors, **fitted})
        return replace(
            self, checkpoint=checkpoint, plans=plans, account=account, named=[*self.named, self.checkpoint.tensors]
        )


class _Planned(NamedTuple):
    value: Value
    plan: TensorPlan


def blend(
    work: Workspace, recipe: Recipe, aligned: Aligned, dtype: str | None, seed: int, problems: RecipeProblems
) -> MergedModel:
    layout, picker = lay_out(recipe, aligned, problems), Picker(aligned)
    check_filters(recipe, (name for output in layout.outputs for name in (output.name, *output.names)), problems)
    planner = _TensorPlanner(recipe, picker, dtype or recipe.out_dtype or recipe.dtype, seed, work.device)
    planned = planner.plan_all(layout)
    for name in _unequal(work, planner.buffers):
        picker.refusals.add("The models differ in buffers that cannot be averaged, such as integers", name)
    problems.refusals += [*picker.refusals, *aligned.conflicts]
    problems.warnings += picker.warnings
    problems.raise_if_any()

    lead, plans = aligned.models[aligned.lead], [plan for _, plan in planned.values()]
    output = replace(lead, tensors={name: value for name, (value, _) in planned.items()}, unrounded={})
    output_dtype = output.dtype
    if planner.dtype or output_dtype != lead.dtype:
        output = output.with_config(with_dtype(output.config, output_dtype))
    owners = {split_component(plan.name)[0]: plan.sources[0].model for plan in plans}
    for component, owner in owners.items():
        output = with_component_files(output, component, aligned.models[owner]) if component else output
    output = restacked(aligned, layout.stacks, output, problems)
    problems.raise_if_any()
    if work.device in merged.KERNEL_DEVICES:
        work.use_torch_for(output.tensors.values())
    else:
        work.use_torch()
    dtype_notes = tuple(planner.notes(output_dtype))
    output = replace(output, notes=(*picker.notes, *dtype_notes), warnings=tuple(problems.warnings))
    account = _account(recipe, aligned, layout, plans)
    named = _behind_entries(aligned, layout)
    return MergedModel(recipe, output, plans, list(planner.spared), account, named, planner.origins, dtype_notes)


@dataclass(frozen=True)
class _TensorPlanner:
    recipe: Recipe
    picker: Picker
    dtype: str | None
    seed: int
    device: str
    spared: dict[str, None] = field(default_factory=dict)
    buffers: list[tuple[str, list[Value]]] = field(default_factory=list)
    """These cannot be averaged, and so must be equal in all the models."""
    origins: dict[str, tuple[Value, ...]] = field(default_factory=dict)
    _parameters: dict[str, TensorParameters] = field(default_factory=dict)
    """Tensors with equal parameters share one copy of them."""

    def plan_all(self, layout: MergeLayout) -> dict[str, _Planned]:
        parts: dict[str, list[_Planned]] = {}
        for output in layout.outputs:
            picks = self.picker.picks_for(output, with_base=self.recipe.method.base != "none")
            if picks and (planned := self._plan(output, picks)):
                parts.setdefault(output.name, []).append(planned)
                if not output.table:
                    self.origins[output.name] = self._origins([picks.base] if picks.base else picks.models)
        lead = self.picker.aligned.lead
        for name in layout.unclaimed:
            self.picker.warnings.add(f"In none of the recipe's modules, and so copied from {lead}", name)
            pick = Pick(RecipeSource(lead), lead, name, self.picker.aligned.models[lead].tensors[name])
            parts[name] = [self._average(name, [pick], "It is in none of the recipe's modules.")]
        axes = {output.name: output.table.axis for output in layout.outputs if output.table}
        return {
            name: _joined(parts[name], axes[name]) if name in axes else parts[name][0]
            for name in sorted(parts, key=wording.natural_order)
        }

    def notes(self, output_dtype: str) -> Iterator[str]:
        models = self.picker.aligned.models
        if not self.dtype and len(dtypes := sorted({models[name].dtype for name in self.recipe.merged})) > 1:
            yield f"The models are in {' and '.join(dtypes)}, so the output is {output_dtype}. --dtype sets another."
        if self.spared:
            yield f"Kept what is stored wider than the rest in its own dtype: {wording.listing(self.spared, 3)}."

    def _plan(self, output: OutputTensor, picks: Picks) -> _Planned | None:
        method, name = self.recipe.method, output.name
        if name.endswith("num_batches_tracked"):
            return self._average(name, picks.all[:1], "It counts training steps.")
        if not all(_is_arithmetic(pick.value) for pick in picks.all):
            self.buffers.append((name, [pick.value for pick in picks.all]))
            return self._average(name, picks.all[:1], "It is no weight, and is equal in all the models.")
        if picks.averaged_because:
            return self._average(name, picks.models, picks.averaged_because)
        if not picks.models or (len(picks.all) == 1 and method.base != "none" and method.most):
            return self._average(name, picks.all, "Its slice has one source.")
        if (parameters := resolve(self.recipe, output, picks.models, self.picker.refusals)) is None:
            return None
        parameters = self._parameters.setdefault(repr((parameters.shared, parameters.each)), parameters)
        if method.most == 1 and parameters.arithmetic == WeightedSum((1.0,)):
            return self._average(name, picks.models, None)
        value = merged.merged(
            name,
            parameters.arithmetic,
            [self._input(pick) for pick in picks.models],
            picks.base and self._input(picks.base),
            dtype=self._dtype_for(name, picks.all),
            seed=seed_for(self.seed, f"{name} {output.layers}" if output.table else name),
            device=self.device,
        )
        if isinstance(parameters.arithmetic, Spectral):
            aligned = self.picker.aligned
            architecture = aligned.work.classes.own(aligned.models[aligned.lead])
            from regraft.merging.core_space import spectral_merge

            value = spectral_merge(value, parameters.arithmetic, architecture, self.device)
        pairs = zip(picks.models, parameters.each, strict=True)
        plan = TensorPlan.compact(
            name=name,
            action="merged",
            dtype=value.spec.dtype,
            shape=value.spec.shape,
            sources=[_source(pick, values) for pick, values in pairs],
            base=picks.base and _source(picks.base),
            parameters=parameters.shared,
        )
        return _Planned(value, plan)

    def _average(self, name: str, picks: Sequence[Pick], reason: str | None) -> _Planned:
        """Take the plain mean, without the method. Of one tensor, that is a copy."""
        value = picks[0].value
        if _is_arithmetic(value):
            value = merged.mean_of(name, [self._input(pick) for pick in picks], self._dtype_for(name, picks))
        plan = TensorPlan.compact(
            name=name,
            action="copied" if len(picks) == 1 else "merged",
            dtype=value.spec.dtype,
            shape=value.spec.shape,
            sources=[_source(pick) for pick in picks],
            reason=reason,
        )
        return _Planned(value, plan)

    def _origins(self, picks: Sequence[Pick]) -> tuple[Value, ...]:
        models = self.picker.aligned.models
        return tuple(origin for pick in picks for origin in models[pick.model].origins_of(pick.tensor))

    def _input(self, pick: Pick) -> Value:
        """A recipe's dtype rounds the inputs that are stored in another, unless it holds them exactly."""
        dtype, stored = self.recipe.dtype, self._written_spec(pick).dtype
        if dtype is None or dtype == stored or self._is_spared(pick, dtype) or DTYPES[dtype].bits > DTYPES[stored].bits:
            return pick.value
        return merged.mean_of(pick.tensor, [pick.value], dtype)

    def _dtype_for(self, name: str, picks: Sequence[Pick]) -> str:
        if self.dtype:
            if not any(self._is_spared(pick, self.dtype) for pick in picks):
                return self.dtype
            self.spared[name] = None
        return merged.promoted(self._written_spec(pick).dtype for pick in picks)

    def _is_spared(self, pick: Pick, dtype: str) -> bool:
        return DTypeRule(self.picker.aligned.models[pick.model].dtype, dtype).spares(self._written_spec(pick))

    def _written_spec(self, pick: Pick) -> Spec:
        """What is not rounded yet counts, for the output's dtype, as what it would have been written in."""
        return self.picker.aligned.models[pick.model].saved_spec(pick.tensor)


def _source(pick: Pick, parameters: Values = _NO_PARAMETERS) -> TensorSource:
    return TensorSource.compact(model=pick.model, tensor=pick.tensor, parameters=parameters)


def _joined(parts: list[_Planned], axis: int) -> _Planned:
    """Put a table with a part for each layer together again."""
    from regraft.tensors.derived import concatenated

    value = concatenated([value for value, _ in parts], axis, merged.promoted(plan.dtype for _, plan in parts))
    sources = {source.model: source for _, plan in parts for source in plan.sources}
    plan = TensorPlan(
        name=parts[0].plan.name,
        action="merged" if any(plan.action == "merged" for _, plan in parts) else "copied",
        dtype=value.spec.dtype,
        shape=value.spec.shape,
        sources=[TensorSource(model=model, tensor=source.tensor) for model, source in sources.items()],
        reason="It has a part for each layer, which is made as that layer is.",
    )
    return _Planned(value, plan)


def _unequal(work: Workspace, buffers: list[tuple[str, list[Value]]]) -> list[str]:
    work.use_torch_for(value for _, values in buffers for value in values)
    jobs = {
        (name, other): Job(same_values, (first, other), first.spec.nbytes)
        for name, (first, *rest) in buffers
        for other in rest
    }
    return [name for (name, _), is_same in work.runner.run_keyed("Comparing", jobs).items() if not is_same]


def _account(recipe: Recipe, aligned: Aligned, layout: MergeLayout, plans: list[TensorPlan]) -> list[Entry]:
    read = {*(name for output in layout.outputs for name in output.names), *layout.unclaimed}
    held = dict.fromkeys(name for model in recipe.merged for name in aligned.models[model].tensors)
    outputs = {plan.name for plan in plans}

    def why_dropped(name: str) -> str:
        other = " The output's tensor of this name comes from another layer." if name in outputs else ""
        return f"The recipe takes it from no model.{other}"

    return [
        *(Entry.compact(tensor=plan.name, action=plan.action, reason=_reason_for(plan)) for plan in plans),
        *aligned.dropped,
        *(Entry(tensor=name, action="dropped", reason=why_dropped(name)) for name in held if name not in read),
    ]


def _reason_for(plan: TensorPlan) -> str | None:
    moved = dict.fromkeys(source.tensor for source in plan.sources if source.tensor != plan.name)
    return " ".join(filter(None, [plan.reason, f"It comes from {' and '.join(moved)}."])) if moved else plan.reason


def _behind_entries(aligned: Aligned, layout: MergeLayout) -> list[Mapping[str, Value]]:
    """The account goes by names, so an output's entry stands for its sources' names in every model."""
    moved: dict[tuple[str, int], dict[str, Value]] = {}
    for output in layout.outputs:
        for place, name in enumerate(output.names):
            for label, model in aligned.models.items() if name != output.name else ():
                if name in model.tensors:
                    moved.setdefault((label, place), {})[output.name] = model.tensors[name]
    return [*(model.tensors for model in aligned.models.values()), *moved.values()]


def _is_arithmetic(value: Value) -> bool:
    """It is not an integer buffer, an empty tensor, or the lone infinity by which some models say "no limit"."""
    if value.spec.numel == 1 and isinstance(value, Stored):
        return value.spec.is_float and is_finite(value.read_bytes(range(1)), value.spec.dtype)
    return value.spec.is_float and value.spec.numel > 0
