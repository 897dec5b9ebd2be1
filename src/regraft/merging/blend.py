"""From aligned models and a recipe to the merged model, whose tensors are computed as they are read."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from regraft import wording
from regraft.engine.digests import same_values
from regraft.engine.job import Job, seed_for
from regraft.engine.options import DTypeRule
from regraft.merging.aligning.alignment import Aligned
from regraft.merging.arithmetic import mean_of, merged, promoted
from regraft.merging.layout.cells import Cell, lay_out
from regraft.merging.layout.configs import restacked
from regraft.merging.parameters import check_filters, resolve
from regraft.merging.recipes.recipe import Recipe, Source
from regraft.merging.results import TensorPlan, TensorSource
from regraft.merging.workbench import Workbench
from regraft.store.configfields import with_dtype
from regraft.store.hashing import is_finite
from regraft.store.names import absent_submodel, ancestors
from regraft.store.receipt import Entry
from regraft.store.spec import DTYPES, main_dtype
from regraft.store.values import Stored, Value

Taken = tuple[Source, str]
"""A source, and the name of the tensor in it."""


class Blend:
    def __init__(self, bench: Workbench, recipe: Recipe, aligned: Aligned, dtype: str | None, seed: int) -> None:
        self.bench, self.recipe, self.aligned, self.seed = bench, recipe, aligned, seed
        self.models, self.dtype = aligned.models, dtype or recipe.out_dtype or recipe.dtype
        self.plans: dict[str, TensorPlan] = {}
        self.spared: list[str] = []
        self._tensors: dict[str, Value] = {}
        self._must_agree: dict[str, list[Value]] = {}
        # Each thing to say, with the tensors that it is true of.
        self._problems: dict[str, list[str]] = defaultdict(list)
        self._warnings: dict[str, list[str]] = defaultdict(list)

        findings, lead = bench.findings, self.models[aligned.lead]
        layout = lay_out(recipe, aligned, findings)
        check_filters(recipe, (name for cell in layout.cells for name in (cell.name, *cell.names)), findings)
        for cell in layout.cells:
            self._place(cell)
        for name in layout.unclaimed:
            self._warnings[f"In none of the recipe's modules, and so copied from {aligned.lead}"].append(name)
            self._copy(name, [(Source(aligned.lead), name)], "It is in none of the recipe's modules.")
        self._compare_buffers()
        for said, report in ((self._problems, findings.refuse), (self._warnings, findings.warn)):
            for sentence, names in said.items():
                is_general = len(names) >= len(layout.cells) - len(self._must_agree) > 1
                report(sentence if is_general else f"{sentence.rstrip('.')}: {wording.listing(names, 2)}.")
        findings.stop_at_problems()

        order = sorted(self._tensors, key=wording.natural_order)
        output = replace(lead, tensors={name: self._tensors[name] for name in order})
        self.main_dtype = main_dtype(value.spec for value in output.tensors.values())
        if self.dtype or self.main_dtype != self._main_dtypes[aligned.lead]:
            output = output.with_config(with_dtype(output.config, self.main_dtype))
        self.checkpoint = restacked(bench, aligned, layout.stacks, output)
        findings.stop_at_problems()
        bench.prepare_for(output.tensors.values())
        read = {name for cell in layout.cells for name in cell.names} | {*layout.unclaimed}
        self._unread = dict.fromkeys(
            name for own in self._merged for name in self.models[own].tensors if name not in read
        )

    @property
    def account(self) -> list[Entry]:
        plans = (self.plans[name] for name in self.checkpoint.tensors)
        return [
            *(Entry(tensor=plan.name, action=plan.action, reason=plan.reason) for plan in plans),
            *self.aligned.dropped,
            *(Entry(tensor=name, action="dropped", reason="No slice takes its layer.") for name in self._unread),
        ]

    def notes(self) -> Iterator[str]:
        if not self.dtype and len(dtypes := sorted({self._main_dtypes[name] for name in self._merged})) > 1:
            yield f"The models are in {' and '.join(dtypes)}, so the output is {self.main_dtype}. --dtype sets another."
        if self.spared:
            yield f"Kept what is stored wider than the rest in its own dtype: {wording.listing(self.spared, 3)}."

    def _place(self, cell: Cell) -> None:
        method, name = self.recipe.method, cell.name
        taken: list[Taken] = list(zip(cell.part.sources, cell.names, strict=True))
        base = next((own for own in taken if own[0].model == cell.part.base and method.base != "none"), None)
        others = [own for own in taken if own is not base]
        if name in self.aligned.new_head and base and all(map(self._has, others)):
            self._warnings["The base has no such head, so it is the plain mean of the models'"].append(name)
            if self._fit(name, others):
                value = mean_of(name, [self._value(own) for own in others], self._dtype_for(name, others))
                self._add(name, value, "merged", others, reason="The base has no such head, so it is the mean.")
            return
        if not all(map(self._has, taken)):
            if (stand_in := self._stand_in(name, taken, base)) is None:
                return
            if sum(map(self._has, taken)) <= 1:
                self._copy(name, [stand_in], "Only this model has its sub-model.")
                return
            # The model that lacks it counts as having left it unchanged.
            base = base and (base if self._has(base) else stand_in)
            others = [own if self._has(own) else (replace(own[0], model=stand_in[0].model), own[1]) for own in others]
            taken = [*others, *filter(None, [base])]
        if not self._fit(name, taken):
            return
        values = [self._value(own) for own in taken]
        if name.endswith("num_batches_tracked"):
            self._copy(name, [base or taken[0]], "It counts training steps.")
        elif not all(map(_is_arithmetic, values)):
            self._must_agree[name] = values
            self._copy(name, taken, "It is equal in all the models, and is not a weight.")
        elif not others or (len(taken) == 1 and method.base != "none" and method.most):
            self._copy(name, taken, "Its slice has one source.")
        else:
            self._merge(cell, others, base)

    def _merge(self, cell: Cell, others: list[Taken], base: Taken | None) -> None:
        method, name = self.recipe.method, cell.name
        resolved = resolve(self.recipe, cell, others)
        for problem in resolved.problems:
            self._problems[problem].append(name)
        if resolved.problems:
            return
        if resolved.arguments == {"scale": (1.0,)} and method.name == "passthrough":
            self._copy(name, others, None)
            return
        dtype = self._dtype_for(name, [*others, *filter(None, [base])])
        value = merged(
            name,
            method,
            [self._input(name, own) for own in others],
            base and self._input(name, base),
            resolved.arguments,
            dtype=dtype,
            seed=seed_for(self.seed, name),
            fused=self.bench.fused,
        )
        self._add(name, value, "merged", others)
        sources = [
            own.model_copy(update={"parameters": values})
            for own, values in zip(self.plans[name].sources, resolved.each, strict=True)
        ]
        update = {"sources": sources, "base": base and _described(base), "parameters": resolved.shared}
        self.plans[name] = self.plans[name].model_copy(update=update)

    def _copy(self, name: str, taken: Sequence[Taken], reason: str | None) -> None:
        value = self._value(taken[0])
        if _is_arithmetic(value):
            value = mean_of(name, [self._input(name, taken[0])], self._dtype_for(name, taken[:1]))
        self._add(name, value, "copied", taken[:1], reason=reason)

    def _add(self, name: str, value: Value, action: str, taken: Sequence[Taken], *, reason: str | None = None) -> None:
        self._tensors[name] = value
        self.plans[name] = TensorPlan.model_validate(
            {"name": name, "action": action, "dtype": value.spec.dtype, "shape": value.spec.shape, "reason": reason}
            | {"sources": list(map(_described, taken))}
        )

    def _stand_in(self, name: str, taken: list[Taken], base: Taken | None) -> Taken | None:
        """What a model counts as having, if it was saved without the whole sub-model around a tensor."""
        lead = (Source(self.aligned.lead), taken[0][1])
        owner = next(own for own in (*filter(None, [base]), *taken, lead, *self._anywhere(name)) if self._has(own))
        theirs, found = self.models[owner[0].model], True
        for source, tensor in taken:
            model = self.models[source.model]
            if tensor in model.tensors:
                continue
            # With names of its own as well, the model is more likely of another architecture.
            if absent_submodel(tensor, self._modules[source.model]) and model.tensors.keys() <= theirs.tensors.keys():
                self._warnings[
                    f"{source.model} was saved without a sub-model, which is kept from {theirs.label}"
                ].append(name)
                continue
            found = False
            kinds = [own.config.get("model_type") for own in (model, theirs)]
            cause = f" (a {kinds[0]} and a {kinds[1]} cannot be merged)" if all(kinds) and kinds[0] != kinds[1] else ""
            self._problems[f"{source.model} lacks tensors that {theirs.label} has{cause}"].append(tensor)
        return owner if found else None

    def _anywhere(self, name: str) -> list[Taken]:
        return [(Source(model), name) for model in self._merged]

    def _fit(self, name: str, taken: list[Taken]) -> bool:
        """Whether all have one shape, which outside a slice's layers is also that in the lead's config."""
        lead = (Source(self.aligned.lead), taken[0][1])
        first, *rest = [lead, *taken] if self._has(lead) and self.aligned.lead not in self._merged else taken
        wrong = [own for own in rest if self._value(own).spec.shape != self._value(first).spec.shape]
        for own in wrong:
            shapes = (list(self._value(each).spec.shape) for each in (own, first))
            self._problems[f"{own[0].model} has other shapes than {first[0].model}"].append(
                "{} ({} and {})".format(name, *shapes)
            )
        return not wrong

    def _compare_buffers(self) -> None:
        pairs = {(name, value): values[0] for name, values in self._must_agree.items() for value in values[1:]}
        self.bench.prepare_for([*pairs.values(), *(value for _, value in pairs)])
        jobs = {key: Job(same_values, (first, key[1]), first.spec.nbytes) for key, first in pairs.items()}
        for name in dict.fromkeys(
            key[0] for key, same in self.bench.runner.run_keyed("Comparing", jobs).items() if not same
        ):
            self._problems[
                "The models differ in buffers that cannot be averaged (integers, booleans or limits)"
            ].append(name)

    def _input(self, name: str, taken: Taken) -> Value:
        """A recipe's dtype rounds the inputs too. One that holds them exactly needs no cast."""
        value, dtype = self._value(taken), self.recipe.dtype
        if dtype is None or self._is_spared(taken, dtype) or DTYPES[dtype].bits > DTYPES[value.spec.dtype].bits:
            return value
        return mean_of(name, [value], dtype)

    def _dtype_for(self, name: str, taken: Sequence[Taken]) -> str:
        if self.dtype and not any(self._is_spared(own, self.dtype) for own in taken):
            return self.dtype
        self.spared += [name] * bool(self.dtype)
        return promoted(self._value(own).spec.dtype for own in taken)

    def _is_spared(self, taken: Taken, dtype: str) -> bool:
        return DTypeRule(self._main_dtypes[taken[0].model], dtype).spares(self._value(taken).spec)

    def _has(self, taken: Taken) -> bool:
        return taken[1] in self.models[taken[0].model].tensors

    def _value(self, taken: Taken) -> Value:
        return self.models[taken[0].model].tensors[taken[1]]

    @cached_property
    def _merged(self) -> list[str]:
        return list(dict.fromkeys(source.model for part in self.recipe.slices for source in part.sources))

    @cached_property
    def _main_dtypes(self) -> dict[str, str]:
        return {name: main_dtype(value.spec for value in own.tensors.values()) for name, own in self.models.items()}

    @cached_property
    def _modules(self) -> dict[str, set[str]]:
        return {name: {part for key in own.tensors for part in ancestors(key)} for name, own in self.models.items()}


def _described(taken: Taken) -> TensorSource:
    return TensorSource(model=taken[0].model, tensor=taken[1])


def _is_arithmetic(value: Value) -> bool:
    """Not an integer buffer, an empty tensor, or the lone infinity by which some models say "no limit"."""
    if value.spec.numel == 1 and isinstance(value, Stored):
        return value.spec.is_float and is_finite(value.read_bytes(range(1)), value.spec.dtype)
    return value.spec.is_float and value.spec.numel > 0
