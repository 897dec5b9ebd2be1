"""A transformers classifier. Its temperature is folded into its head."""

from dataclasses import replace

import torch
from torch import Tensor

from regraft import wording
from regraft.calibration.task import (
    Question,
    Saved,
    TextTask,
    Unencodable,
    require_known,
    text_in,
)
from regraft.calibration.temperatures import Calibration
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.data.tables import Row, converted
from regraft.errors import RegraftError
from regraft.models.running.examples import Batch, Example, batched, batched_by_length
from regraft.tensors.derived import Computed, rounded
from regraft.tensors.names import ancestors, owner_of

_CHECKED_ROWS = 16
_WORST_ROUNDING = 0.05  # Far above what bf16 costs, and below what a head that is not linear would show.


class Classifier(TextTask):
    kind = "classifier"

    def read(self, checkpoint: Checkpoint) -> list[Question]:
        options, config = self.options, self.work.classes.own(checkpoint).model.config
        options.refuse_shuffling()
        if config.problem_type == "regression" and options.link is None:
            raise RegraftError(
                f"{checkpoint.label} is a regression model, whose outputs are not probabilities. If they are logits "
                "all the same, pass --link sigmoid."
            )
        names = [str(name) for _, name in sorted(config.id2label.items())]
        is_sigmoid = len(names) == 1 or config.problem_type == "multi_label_classification"
        self.link = options.link or ("sigmoid" if is_sigmoid else "softmax")
        if self.link == "softmax" and len(names) == 1:
            raise RegraftError(f"{checkpoint.label} has one logit, and --link softmax needs two or more.")

        def texts(row: Row) -> tuple[str, str]:
            pair = options.text_pair_column or "text_pair"
            has_pair = options.text_pair_column or pair in row.fields
            return text_in(row, options.text_column), text_in(row, pair) if has_pair else ""

        contents, targets = list(converted(self.rows, texts)), self.targets([names] * len(self.rows))
        return [Question(at, *pair) for at, pair in enumerate(zip(contents, targets, strict=True))]

    def encode(self, content: tuple[str, str]) -> tuple[Example, bool]:
        if not "".join(content).strip():
            raise Unencodable("no text")
        tokenizer, limit, texts = self.model.tokenizer, self.model.longest_input, (content[0], content[1] or None)
        inputs = tokenizer(*texts)
        if is_cut := limit is not None and len(inputs.input_ids) > limit:
            inputs = tokenizer(*texts, truncation=True, max_length=limit)
        require_known(inputs.input_ids, self.model)
        further = {name: torch.tensor([values]) for name, values in inputs.items() if name != "input_ids"}
        return Example({"input_ids": inputs.input_ids}, media=further), is_cut

    def logits(self, inputs: list[Example], title: str) -> list[list[float]]:
        self._sample = inputs[:_CHECKED_ROWS]
        return self._run(inputs, title).tolist()

    def save(self, checkpoint: Checkpoint, calibration: Calibration) -> Saved:
        temperature, view, head = calibration.temperature, self.model.view, self._find_head()
        if not head or any(len(view.tied_to(name)) > 1 or len(view.group_of[name].loaded) > 1 for name in head):
            raise _unfoldable(checkpoint)
        values = {
            name: Computed(view.tensors[name].spec, _divided, (view.tensors[name],), (temperature, name))
            for name in head
        }
        original = self._run(self._sample)
        self.model.replace(values)
        rerun = self._run(self._sample)
        error = float((rerun * temperature - original).abs().max() / original.abs().max().clamp(min=1e-30))
        if not error <= _WORST_ROUNDING:
            raise _unfoldable(checkpoint)
        stored = view.on_disk(values)
        if calibration.buckets:
            self.work.notes.append(
                f"The head holds the global temperature. Those of {wording.listing(calibration.buckets)} need "
                "regraft.Calibration at run time."
            )
        folded = replace(checkpoint, tensors={**checkpoint.tensors, **stored})
        saved = super().save(folded, calibration.model_copy(update={"folded": temperature}))
        return replace(saved, head=list(stored), head_error=error)

    def _run(self, examples: list[Example], title: str | None = None) -> Tensor:
        """A row of logits for each. Nothing is padded, so no model's way with padding can reach a temperature."""
        model, rows = self.model, dict[Example, Tensor]()
        # A decoder without a padding token takes one row at a time.
        has_batches = model.text_field("pad_token_id") is not None
        batches = batched_by_length(examples) if has_batches else batched(examples, pads=False)
        for prediction in model.predict(batches, title):
            logits = prediction.rows[:, 1] if model.has_binary_labels else prediction.rows
            rows |= zip(prediction.batch.examples, logits.reshape(len(prediction.batch.examples), -1), strict=True)
        return torch.stack([rows[example] for example in examples])

    def _find_head(self) -> list[str]:
        """The parameters of the last module that runs. No name says which that is."""
        parameters = self.model.architecture.shapes
        parents = {module for name in parameters for module in ancestors(owner_of(name))}
        leaves = set(map(owner_of, parameters)) - parents - {""}
        order = [stop.name for stop in self.model.walk([Batch((self._sample[0],))], after=leaves)]
        return [name for name in parameters if owner_of(name) in order[-1:]]


def _divided(inputs: list[Tensor], temperature: float, name: str) -> Tensor:
    return rounded(inputs[0].cpu().double() / temperature, inputs[0].dtype, name)


def _unfoldable(checkpoint: Checkpoint) -> RegraftError:
    return RegraftError(
        f"{checkpoint.label} does not end in a linear layer of its own, so a temperature cannot be folded into it. "
        "Save its logits, and use --logits."
    )
