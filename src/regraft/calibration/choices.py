"""A causal language model on multiple choice. An option's logit is its log-likelihood after the prompt."""

from collections import defaultdict
from itertools import takewhile
from typing import NamedTuple

from regraft.calibration.logits import TYPE, group_name
from regraft.calibration.task import (
    Question,
    TextTask,
    Unencodable,
    require_known,
    text_in,
)
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.data.conversations import Passage
from regraft.data.tables import BadRow, Row, as_text, converted, is_blank, unpacked
from regraft.errors import RegraftError
from regraft.models.running.examples import Example, batched_by_length

_Ids = tuple[int, ...]


class _Choice(NamedTuple):
    read: _Ids
    scored: _Ids
    """The tokens that follow the last positions of `read`."""


class MultipleChoice(TextTask):
    kind = "multiple choice"

    def read(self, checkpoint: Checkpoint) -> list[Question]:
        self.options.refuse_shuffling()
        if self.options.link == "sigmoid":
            raise RegraftError("--link sigmoid does not suit a language model, whose options compete.")
        contents = list(converted(self.rows, self._content))
        targets = self.targets([choices for _, choices in contents])
        types = [group_name(row.fields.get(TYPE)) for row in self.rows]
        return [Question(at, *parts) for at, parts in enumerate(zip(contents, targets, types, strict=True))]

    def encode(self, content: tuple[str, list[str]]) -> tuple[list[_Choice], bool]:
        prompt, choices = content
        model, tokenizer = self.model, self.model.tokenizer
        joined = [
            f"{prompt} {choice}" if prompt[-1:].strip() and choice[:1].strip() else prompt + choice
            for choice in choices
        ]
        alone, *wholes = tokenizer([prompt, *joined], add_special_tokens=False).input_ids
        # A token may span the prompt's end, so scoring starts where the spellings part.
        shared = sum(1 for _ in takewhile(lambda ids: len(set(ids)) == 1, zip(alone, *wholes, strict=False)))
        has_start = tokenizer("a").input_ids[:1] == [tokenizer.bos_token_id]
        start = model.encoder.start_for(Passage.of(prompt)) if has_start or not shared else []
        if not (start or shared):
            raise Unencodable("no prompt")
        limit, longest = model.longest_input, len(start) + max(map(len, wholes)) - 1
        excess = max(longest - limit, 0) if limit else 0
        if excess >= shared + len(start):
            raise Unencodable("an option longer than the model reads")
        for whole in wholes:
            require_known(whole[shared:], model)
            require_known(whole, model)
        return [_Choice((*start, *whole[excess:])[:-1], tuple(whole[shared:])) for whole in wholes], excess > 0

    def logits(self, inputs: list[list[_Choice]], title: str) -> list[list[float]]:
        # Options of one token, such as letters, all follow the same input and share its pass.
        wanted: dict[_Ids, list[_Ids]] = defaultdict(list)
        for option in dict.fromkeys(option for options in inputs for option in options):
            wanted[option.read].append(option.scored)
        examples = [
            Example({"input_ids": list(read)}, positions=list(range(len(read) - max(map(len, endings)), len(read))))
            for read, endings in wanted.items()
        ]
        likelihoods: dict[_Choice, float] = {}
        for prediction in self.model.predict(batched_by_length(examples), title):
            for index, example in enumerate(prediction.batch.examples):
                read = tuple(example.ids["input_ids"])
                table = prediction.rows[prediction.owners == index].log_softmax(-1)
                for scored in wanted[read]:
                    likelihoods[_Choice(read, scored)] = float(table[list(range(-len(scored), 0)), list(scored)].sum())
        return [[likelihoods[option] for option in options] for options in inputs]

    def _content(self, row: Row) -> tuple[str, list[str]]:
        prompt, column = text_in(row, self.options.prompt_column), self.options.choices_column
        choices = unpacked(row.listed(column))
        if not isinstance(choices, list) or len(choices) < 2:
            raise BadRow(f'needs two or more `{column}`, in a list such as ["yes", "no"]')
        if any(is_blank(choice) or isinstance(choice, list | dict) for choice in choices):
            raise BadRow("has a choice that is empty, or is not text")
        return prompt, [choice if isinstance(choice, str) else as_text(choice) for choice in choices]
