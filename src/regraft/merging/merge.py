"""The planner behind `merge`: a measuring round for the methods that need one, then the writing round."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.checkpoint.staging import Stage, Target
from regraft.engine.job import Job
from regraft.engine.writer import Plan, write
from regraft.errors import RegraftError
from regraft.formats.receipt import Input
from regraft.merging.alignment.align import align
from regraft.merging.alignment.side_files import carries_temperatures
from regraft.merging.blend import MergedModel
from regraft.merging.card import model_card
from regraft.merging.merged import Merged
from regraft.merging.parents import Parents
from regraft.merging.recipes.recipe import Recipe
from regraft.merging.recipes.request import MergeOptions, MergeRequest
from regraft.merging.results import MergeResult
from regraft.merging.workbench import Workbench
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value


class Merger:
    def __init__(
        self, bench: Workbench, request: MergeRequest, recipe: Recipe, inputs: Parents, options: MergeOptions
    ) -> None:
        self.bench, self.runner, self.request, self.inputs, self.options = bench, bench.runner, request, inputs, options
        aligned = align(bench, inputs, recipe)
        self.blend = MergedModel(bench, recipe, aligned, options.dtype, options.seed)
        output = self.blend.checkpoint
        card = model_card(recipe.method.name, inputs, request.text, for_transformers="model_type" in output.config)
        self.files = {**output.files, sidefiles.CARD: card}
        if stale := [name for name in inputs.merged if carries_temperatures(inputs.models[name].base)]:
            bench.findings.warn(
                f"The temperatures fitted for {wording.listing(stale)} are stale for the merged weights. "
                "`regraft soup` averages and refits them in one step."
            )
        self.plan = self._plan(output.tensors)
        self.need = self.plan.need
        self.runner.require_room("The merge", self.need)

    def preview(self, target: Target) -> MergeResult:
        blend = self.blend
        return MergeResult(
            output=target.label,
            dry_run=True,
            method=blend.recipe.method.name,
            models=list(self.inputs.merged),
            base=self.inputs.base,
            files_from=blend.aligned.lead,
            architecture=blend.checkpoint.declared_class,
            recipe=self.request.text,
            dtype=blend.main_dtype,
            size=self.plan.nbytes,
            shards=self.plan.shards,
            memory=self.runner.budget.enough_for(self.need),
            tensors=[blend.plans[name] for name in blend.checkpoint.tensors],
            dropped=[entry.tensor for entry in blend.account if entry.action == "dropped"],
            spared=blend.spared,
            notes=list(dict.fromkeys([*self.bench.notes, *blend.notes()])),
            warnings=list(dict.fromkeys(self.bench.findings.warnings)),
        )

    def run(self, stage: Stage) -> MergeResult:
        self.plan.require_space(stage)
        tensors = self.blend.checkpoint.tensors
        jobs = {
            name: Job(_find_facts, (value,), value.spec.nbytes)
            for name, value in tensors.items()
            if isinstance(value, Merged) and value.needs_facts
        }
        # The largest first, so that no worker is left alone with an embedding at the end.
        facts = self.runner.run_keyed("Measuring", dict(sorted(jobs.items(), key=lambda own: -own[1].nbytes)))
        measured = {
            name: replace(value, facts=facts[name])
            for name, value in tensors.items()
            if name in facts and isinstance(value, Merged)
        }
        written = write(self.runner, stage, self._plan({**tensors, **measured}))
        inputs = list(self.inputs.describe(self.runner))
        self._require_unchanged(inputs)
        result = self.preview(stage.target).model_copy(update={"dry_run": False})
        written.publish("merge", self.options.model_dump(), inputs, self.blend.account, result)
        return result

    def _plan(self, tensors: Mapping[str, Value]) -> Plan:
        return Plan.for_model(tensors, self.files, self.options.shard_size)

    def _require_unchanged(self, inputs: list[Input]) -> None:
        for before, now in zip(self.request.earlier.inputs if self.request.earlier else [], inputs, strict=False):
            if changed := sorted(
                name for name in before.files | now.files if before.files.get(name) != now.files.get(name)
            ):
                raise RegraftError(
                    f"{now.source} has changed since {self.request.label} was written ({wording.listing(changed, 3)}). "
                    "To merge the models as they are now, run the recipe in the model card."
                )


def _find_facts(reader: Reader, value: Merged) -> tuple[Hashable, ...]:
    return value.find_facts(reader)
