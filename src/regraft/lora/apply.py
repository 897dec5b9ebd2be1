"""The planner behind `apply`."""

import math
from collections.abc import Iterator
from dataclasses import replace

from regraft import wording
from regraft.adapters.adapted import CHANGE, LOST
from regraft.adapters.adapter import Adapter
from regraft.adapters.merge import apply_adapter
from regraft.adapters.rebuild import unlike_the_fine_tune
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.staging import Stage, Target
from regraft.engine.runner import Runner
from regraft.engine.writer import Plan, Tallies, write
from regraft.errors import RegraftError
from regraft.inputs import Model
from regraft.lora.results import ApplyResult
from regraft.models.classes import Classes
from regraft.models.identity import fingerprint, identify
from regraft.models.view import unchecked_warning, view_of
from regraft.provenance import describe_inputs
from regraft.tensors.spec import main_dtype

_WORRYING_LOSS = 0.25


class Application:
    def __init__(
        self,
        runner: Runner,
        base: Model,
        adapter: Adapter,
        scale: float,
        dtype: str | None,
        shard_size: int,
        trust_remote_code: bool,
    ) -> None:
        self.runner, self.classes, self.adapter, self.scale = runner, Classes(trust_remote_code), adapter, scale
        self.options = {
            "scale": scale,
            "dtype": dtype,
            "shard_size": shard_size,
            "any_base": base.any_base,
            "device": runner.device,
        }
        self.base = base.checkpoint(runner, self.classes)
        self.applied = apply_adapter(
            runner, self.classes, self.base, adapter, strength=scale, dtype=dtype, any_base=base.any_base, tallied=True
        )
        self.output = self.applied.checkpoint
        self.plan = Plan.for_model(self.output.tensors, self.output.files, shard_size)
        runner.require_room(f"Applying {adapter.label}", self.plan.need)

    def preview(self, target: Target) -> ApplyResult:
        named: dict[str, list[str]] = {action: [] for action in ("merged", "replaced", "dropped", "copied")}
        for entry in self.applied.account:
            named[entry.action].append(entry.tensor)
        view = view_of(self.runner, self.base, self.classes.own(self.base))
        return ApplyResult(
            base=self.base.label,
            adapter=self.adapter.label,
            output=target.label,
            dry_run=True,
            scale=self.scale,
            dtype=main_dtype(value.spec for value in self.output.tensors.values()),
            size=self.plan.nbytes,
            shards=self.plan.shards,
            merged=named["merged"],
            replaced=named["replaced"],
            dropped=named["dropped"],
            copied=len(named["copied"]),
            spared=self.applied.spared,
            notes=[*self.output.notes, *self._notes()],
            warnings=[*self.output.warnings, *unchecked_warning(view)],
        )

    def run(self, stage: Stage) -> ApplyResult:
        written = write(self.runner, stage, self.plan)
        saved = replace(self.output, tensors=written.tensors)
        lost = _lost_share(written.tallies)
        result = self.preview(stage.target)
        warnings = result.warnings
        if lost is not None and lost > _WORRYING_LOSS:
            warnings = [
                *warnings,
                f"The change is small for {result.dtype}: rounding puts it off by {wording.percent(lost)}. "
                "Use --dtype float32 to keep it.",
            ]
        identity = fingerprint(self.runner, view_of(self.runner, saved, self.classes.own(saved)))
        self._check_rebuilt(saved)
        result = result.model_copy(
            update={
                "dry_run": False,
                "lost_to_rounding": lost,
                "fingerprint": identity.id,
                "exact": bool(self.applied.rebuilt) and not self.options["dtype"],
                "warnings": warnings,
            }
        )
        inputs = describe_inputs(self.runner, "base", self.base, identify(self.runner, self.classes, self.base))
        inputs += describe_inputs(self.runner, "adapter", self.adapter.checkpoint)
        written.publish("apply", self.options, inputs, self.applied.account, result)
        return result

    def _check_rebuilt(self, saved: Checkpoint) -> None:
        patch, rebuilt = self.adapter.sidecar.patch, self.applied.rebuilt
        if patch is None or rebuilt is None:
            return
        model = rebuilt if self.options["dtype"] else saved
        view = view_of(self.runner, model, self.classes.like(model, self.applied.placement.view.architecture))
        if wrong := unlike_the_fine_tune(self.runner, patch, view):
            raise RegraftError(
                f"{self.adapter.label} does not rebuild its fine-tune: {wording.listing(wrong, 3)} came out different. "
                "Its patch is damaged; download it again."
            )

    def _notes(self) -> Iterator[str]:
        placement = self.applied.placement
        if self.scale != 1 and (whole := [*placement.replacements, *placement.token_rows, *self.adapter.extra]):
            yield f"--scale changed only the low-rank part. These were replaced in full: {wording.listing(whole, 3)}."
        if self.scale != 1 and self.adapter.config.use_dora:
            yield "--scale multiplied the whole DoRA change, of magnitude and of direction alike."
        if self.adapter.files:
            yield f"Took {wording.listing(self.adapter.files)} from the adapter."
        if self.applied.spared:
            yield f"--dtype spared what is stored wider than the rest: {wording.listing(self.applied.spared, 3)}."


def _lost_share(tallies: Tallies) -> float | None:
    change, lost = (sum(amount for (_, kind), amount in tallies.items() if kind == own) for own in (CHANGE, LOST))
    return math.sqrt(lost / change) if change else None
