"""`--text`: fitting the rounding to some text, and judging it on other text."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from regraft.data.text import TextFile
from regraft.engine.writer import Tallies
from regraft.exporting.export import Export, Types
from regraft.models.running.examples import Batch
from regraft.models.running.generation import sample_text
from regraft.models.running.kl import SavedPrediction, save_predictions, score
from regraft.models.running.model import RunningModel, open_running
from regraft.models.running.moments import moment_bytes
from regraft.quantizing.gptq import feedback_bytes, rounded_with_feedback
from regraft.quantizing.results import LEAST_TOKENS, HeldOut
from regraft.tensors.value import Value
from regraft.workspace import Workspace

_HELD_OUT_EVERY = 8
_MOST_HELD_OUT_TOKENS = 4096


@dataclass(frozen=True)
class Unquantized:
    """The unquantized model, running, and its text."""

    work: Workspace
    export: Export
    model: RunningModel
    fitted: list[Batch]
    held_out: list[Batch]

    def predictions(self, batches: list[Batch]) -> list[SavedPrediction]:
        """Those of the unquantized model."""
        self.model.load(self.export.checkpoint)
        return save_predictions(self.model.predict(batches, "Running the model"), self.work.scratch)

    def divergence(
        self, reference: list[SavedPrediction], types: Types, stored: Mapping[str, Value], title: str | None
    ) -> float:
        """The mean KL from the reference, with these of the output's tensors as they are stored."""
        checkpoint = self.export.checkpoint
        restored = self.export.restored(types, stored)
        # A stored copy of a tied embedding is not in the output, so the model must use the rounded one for both.
        tensors = {name: value for name, value in checkpoint.tensors.items() if name not in self.export.tied_copies}
        self.model.load(replace(checkpoint, tensors=tensors | restored))
        return score(self.model, reference, title=title).mean_divergence


def open_model(work: Workspace, export: Export, text: TextFile | None, max_tokens: int) -> RunningModel:
    """This refuses if the model cannot be run within the memory."""
    rounding = max(feedback_bytes(route) for route in export.routes.values() if len(route.shape) > 1)
    (model,) = open_running(
        work.runner,
        work.classes,
        [export.checkpoint],
        tokens=max_tokens,
        inside_blocks=True,
        generates=text is None or text.has_prompts,
        beside=lambda models: rounding + moment_bytes(models[0], models[0].linear_layers + models[0].fused_experts),
    )
    return model


def unquantized_on(
    work: Workspace, export: Export, model: RunningModel, text: TextFile | None, max_tokens: int
) -> Unquantized:
    sample = sample_text(model, text, least=LEAST_TOKENS, most=max_tokens, seed=work.seed, fewest_passages=4)
    work.notes += sample.notes
    work.warnings += model.warnings
    count = max(len(sample.passages) * min(max_tokens // _HELD_OUT_EVERY, _MOST_HELD_OUT_TOKENS) // max_tokens, 1)
    return Unquantized(
        work, export, model, model.batches(sample.passages[count:]), model.batches(sample.passages[:count])
    )


def fit(
    unquantized: Unquantized, types: Types, nearest: Mapping[str, Value], exact: Collection[str]
) -> tuple[dict[str, Value], Tallies, HeldOut]:
    """The tensors to store and the errors of those that were fitted. The `exact` ones need no fitting."""
    export, reference = unquantized.export, unquantized.predictions(unquantized.held_out)
    encoders = {name: encoder for name in nearest if name not in exact and (encoder := export.encoder_of(types[name]))}
    fitted, tallies = (
        rounded_with_feedback(unquantized.work, unquantized.model, unquantized.fitted, export, encoders)
        if encoders
        else ({}, {})
    )
    stored = {**nearest, **fitted}
    kl = nearest_kl = unquantized.divergence(reference, types, nearest, "Measuring plain rounding")
    if fitted and (kl := unquantized.divergence(reference, types, stored, "Measuring the fit")) >= nearest_kl:
        unquantized.work.notes.append(
            f"The fit did no better on held-out text (KL {kl:.2g}), so plain rounding was kept."
        )
        stored, tallies, kl = dict(nearest), {}, nearest_kl
    tokens, fitted_tokens = (
        sum(batch.tokens for batch in batches) for batches in (unquantized.held_out, unquantized.fitted)
    )
    return stored, tallies, HeldOut(kl=kl, nearest_kl=nearest_kl, tokens=tokens, fitted_tokens=fitted_tokens)
