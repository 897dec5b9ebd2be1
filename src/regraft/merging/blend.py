"""From aligned models and a recipe to the merged model, whose tensors are computed as they are read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from regraft import wording
from regraft.checkpoint.config import with_dtype
from regraft.engine.digests import same_values
from regraft.engine.job import Job, seed_for
from regraft.formats.receipt import Entry
from regraft.merging.alignment.align import Aligned
from regraft.merging.layout.parameters import Resolved, check_filters, resolve
from regraft.merging.layout.picks import Pick, Picker, Picks
from regraft.merging.layout.restack import restacked
from regraft.merging.layout.slices import OutputTensor, lay_out
from regraft.merging.merged import mean_of, merged, promoted
from regraft.merging.recipes.problems import Remarks
from regraft.merging.recipes.recipe import Recipe, RecipeSource
from regraft.merging.results import TensorPlan, TensorSource
from regraft.merging.workbench import Workbench
from regraft.tensors.hashing import is_finite
from regraft.tensors.spec import DTYPES, DTypeRule, main_dtype
from regraft.tensors.value import Stored, Value


class MergedModel:
    def __init__(self, bench: Workbench, recipe: Recipe, aligned: Aligned, dtype: str | None, seed: int) -> None:
        self.bench, self.recipe, self.aligned, self.seed = bench, recipe, aligned, seed
        self.dtype = dtype or recipe.out_dtype or recipe.dtype
        self.plans: dict[str, TensorPlan] = {}
        self.spared: list[str] = []
        self._tensors: dict[str, Value] = {}
        self._buffers: dict[str, list[Value]] = {}
        self._remarks = Remarks()
        self._dtypes = {name: main_dtype(v.spec for v in own.tensors.values()) for name, own in aligned.models.items()}

        findings, lead, picker = bench.findings, aligned.models[aligned.lead], Picker(aligned, self._remarks)
        self._layout = layout = lay_out(recipe, aligned, findings)
        check_filters(recipe, (name for cell in layout.cells for name in (cell.name, *cell.names)), findings)
        for cell in layout.cells:
            if picks := picker.picks_for(cell, with_base=recipe.method.base != "none"):
                self._place(cell, picks)
        for name in layout.unclaimed:
            self._remarks.warn(f"In none of the recipe's modules, and so copied from {aligned.lead}", name)
            pick = Pick(RecipeSource(aligned.lead), aligned.lead, name, lead.tensors[name])
            self._average(name, [pick], "It is in none of the recipe's modules.")
        self._compare_buffers()
        self._remarks.hand_to(findings)
        findings.stop_at_problems()

        output = replace(
            lead, tensors={name: self._tensors[name] for name in sorted(self._tensors, key=wording.natural_order)}
        )
        self.main_dtype = main_dtype(value.spec for value in output.tensors.values())
        if self.dtype or self.main_dtype != self._dtypes[aligned.lead]:
            output = output.with_config(with_dtype(output.config, self.main_dtype))
        self.checkpoint = restacked(bench, aligned, layout.stacks, output)
        findings.stop_at_problems()
        bench.prepare_for(output.tensors.values())

    @property
    def account(self) -> list[Entry]:
        plans = (self.plans[name] for name in self.checkpoint.tensors)
        read = {*(name for cell in self._layout.cells for name in cell.names), *self._layout.unclaimed}
        held = dict.fromkeys(name for own in self.recipe.merged for name in self.aligned.models[own].tensors)
        return [
            *(Entry(tensor=plan.name, action=plan.action, reason=plan.reason) for plan in plans),
            *self.aligned.dropped,
            *(
                Entry(tensor=name, action="dropped", reason="The recipe takes it from no model.")
                for name in held
                if name not in read
            ),
        ]

    def notes(self) -> Iterator[str]:
        if not self.dtype and len(dtypes := sorted({self._dtypes[name] for name in self.recipe.merged})) > 1:
            yield f"The models are in {' and '.join(dtypes)}, so the output is {self.main_dtype}. --dtype sets another."
        if self.spared:
            yield f"Kept what is stored wider than the rest in its own dtype: {wording.listing(self.spared, 3)}."

    def _place(self, cell: OutputTensor, picks: Picks) -> None:
        method, name = self.recipe.method, cell.name
        if name.endswith("num_batches_tracked"):
            self._average(name, picks.all[:1], "It counts training steps.")
        elif not all(_is_arithmetic(own.value) for own in picks.all):
            self._buffers[name] = [own.value for own in picks.all]
            self._average(name, picks.all[:1], "It is no weight, and is equal in all the models.")
        elif picks.averaged_because:
            self._average(name, picks.models, picks.averaged_because)
        elif not picks.models or (len(picks.all) == 1 and method.base != "none" and method.most):
            self._average(name, picks.all, "Its slice has one source.")
        else:
            resolved = resolve(self.recipe, cell, picks.models)
            for problem in resolved.problems:
                self._remarks.refuse(problem, name)
            if method.name == "passthrough" and resolved.arguments == {"scale": (1.0,)}:
                self._average(name, picks.models, None)
            elif not resolved.problems:
                self._merge(name, picks, resolved)

    def _merge(self, name: str, picks: Picks, resolved: Resolved) -> None:
        value = self._tensors[name] = merged(
            name,
            self.recipe.method,
            [self._input(own) for own in picks.models],
            picks.base and self._input(picks.base),
            resolved.arguments,
            dtype=self._dtype_for(name, picks.all),
            seed=seed_for(self.seed, name),
            fused=self.bench.fused,
        )
        pairs = zip(picks.models, resolved.each, strict=True)
        self.plans[name] = TensorPlan(
            name=name,
            action="merged",
            dtype=value.spec.dtype,
            shape=value.spec.shape,
            sources=[TensorSource(model=own.model, tensor=own.tensor, parameters=values) for own, values in pairs],
            base=picks.base and TensorSource(model=picks.base.model, tensor=picks.base.tensor),
            parameters=resolved.shared,
        )

    def _average(self, name: str, picks: Sequence[Pick], reason: str | None) -> None:
        """Without the method. Of one tensor, that is a copy."""
        value = picks[0].value
        if _is_arithmetic(value):
            value = mean_of(name, [self._input(own) for own in picks], self._dtype_for(name, picks))
        self._tensors[name] = value
        self.plans[name] = TensorPlan(
            name=name,
            action="copied" if len(picks) == 1 else "merged",
            dtype=value.spec.dtype,
            shape=value.spec.shape,
            sources=[TensorSource(model=own.model, tensor=own.tensor) for own in picks],
            reason=reason,
        )

    def _compare_buffers(self) -> None:
        self.bench.prepare_for(value for values in self._buffers.values() for value in values)
        jobs = {
            (name, other): Job(same_values, (first, other), first.spec.nbytes)
            for name, (first, *rest) in self._buffers.items()
            for other in rest
        }
        for (name, _), is_same in self.bench.runner.run_keyed("Comparing", jobs).items():
            if not is_same:
                self._remarks.refuse("The models differ in buffers that cannot be averaged, such as integers", name)

    def _input(self, pick: Pick) -> Value:
        """A recipe's dtype rounds the inputs too. One that holds them exactly needs no cast."""
        dtype = self.recipe.dtype
        if dtype is None or self._is_spared(pick, dtype) or DTYPES[dtype].bits > DTYPES[pick.value.spec.dtype].bits:
            return pick.value
        return mean_of(pick.tensor, [pick.value], dtype)

    def _dtype_for(self, name: str, picks: Sequence[Pick]) -> str:
        if self.dtype and not any(self._is_spared(own, self.dtype) for own in picks):
            return self.dtype
        self.spared += [name] * bool(self.dtype)
        return promoted(own.value.spec.dtype for own in picks)

    def _is_spared(self, pick: Pick, dtype: str) -> bool:
        return DTypeRule(self._dtypes[pick.model], dtype).spares(pick.value.spec)


def _is_arithmetic(value: Value) -> bool:
    """Not an integer buffer, an empty tensor, or the lone infinity by which some models say "no limit"."""
    if value.spec.numel == 1 and isinstance(value, Stored):
        return value.spec.is_float and is_finite(value.read_bytes(range(1)), value.spec.dtype)
    return value.spec.is_float and value.spec.numel > 0
