"""A transformers classifier. Its temperature is folded into its head."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from regraft import wording
from regraft.calibration.task import (
    Question,
    Saved,
    TextTask,
    Unencodable,
    longest_input,
    require_known,
    require_unicode,
    text_in,
)
from regraft.calibration.temperatures import Calibration
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.data.tables import Row, converted
from regraft.errors import RegraftError
from regraft.models.configs import quietly
from regraft.models.view import view_of
from regraft.tensors.derived import Computed, rounded
from regraft.tensors.reader import Reader

_Inputs = dict[str, list[int]]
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

    def encode(self, content: tuple[str, str]) -> tuple[_Inputs, bool]:
        require_unicode(*content)
        if not "".join(content).strip():
            raise Unencodable("no text")
        model, tokenizer, texts = self.live.model, self.live.tokenizer, (content[0], content[1] or None)
        inputs, limit = tokenizer(*texts), longest_input(model, tokenizer)
        if is_cut := limit is not None and len(inputs.input_ids) > limit:
            inputs = tokenizer(*texts, truncation=True, max_length=limit)
        require_known(inputs.input_ids, model.get_input_embeddings())
        return dict(inputs), is_cut

    def logits(self, inputs: list[_Inputs]) -> list[list[float]]:
        self._sample = inputs[:_CHECKED_ROWS]
        # A decoder without a padding token takes one row at a time.
        has_batches = getattr(self.live.model.config.get_text_config(), "pad_token_id", None) is not None
        limit = {} if has_batches else {"tokens": 1}
        return self.in_batches(
            inputs, lambda one: len(one["input_ids"]), lambda batch: self._run(batch).tolist(), **limit
        )

    def save(self, checkpoint: Checkpoint, calibration: Calibration) -> Saved:
        temperature, view = (
            calibration.temperature,
            view_of(self.work.runner, checkpoint, self.work.classes.own(checkpoint)),
        )
        with torch.no_grad(), quietly():
            original, head = self._find_head()
            if not head or any(len(view.tied_to(name)) > 1 or len(view.group_of[name].loaded) > 1 for name in head):
                raise _unfoldable(checkpoint)
            values = {
                name: Computed(view.tensors[name].spec, _divided, (view.tensors[name],), (temperature, name))
                for name in head
            }
            reader, live = Reader(self.work.runner.device), self.live.model
            as_saved = {name: reader.whole(value).to(live.get_parameter(name).dtype) for name, value in values.items()}
            rerun = torch.cat([self._run([one], as_saved) for one in self._sample])
        error = float((rerun * temperature - original).abs().max() / original.abs().max().clamp(min=1e-30))
        if not error <= _WORST_ROUNDING:
            raise _unfoldable(checkpoint)
        stored = {key: value for name in head for key, value in view.group_of[name].store(values).items()}
        if calibration.buckets:
            self.work.notes.append(
                f"The head holds the global temperature. Those of {wording.listing(calibration.buckets)} need "
                "regraft.Calibration at run time."
            )
        folded = replace(checkpoint, tensors={**checkpoint.tensors, **stored})
        saved = super().save(folded, calibration.model_copy(update={"folded": temperature}))
        return replace(saved, head=list(stored), head_error=error)

    def _run(self, batch: list[_Inputs], replaced: dict[str, Tensor] | None = None) -> Tensor:
        model = self.live.model
        inputs = {key: torch.tensor([one[key] for one in batch], device=model.device) for key in batch[0]}
        output = torch.func.functional_call(model, replaced, (), inputs) if replaced else model(**inputs)
        logits: Tensor = output.logits.float()
        return logits

    def _find_head(self) -> tuple[Tensor, list[str]]:
        """The sample's logits, and the parameters of the last module that ran. No name says which that is."""
        owners = {
            module: [f"{path}.{name}" for name, _ in module.named_parameters(recurse=False)]
            for path, module in self.live.model.named_modules()
        }
        last: list[str] = []

        def note(module: Any, *_: Any) -> None:
            last[:] = owners[module]

        hooks = [
            module.register_forward_hook(note) for module, names in owners.items() if names and not module._modules
        ]
        try:
            return torch.cat([self._run([one]) for one in self._sample]), last
        finally:
            for hook in hooks:
                hook.remove()


def _divided(inputs: list[Tensor], temperature: float, name: str) -> Tensor:
    return rounded(inputs[0].cpu().double() / temperature, inputs[0].dtype, name)


def _unfoldable(checkpoint: Checkpoint) -> RegraftError:
    return RegraftError(
        f"{checkpoint.label} does not end in a linear layer of its own, so a temperature cannot be folded into it. "
        "Save its logits, and use --logits."
    )
