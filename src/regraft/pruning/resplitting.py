"""Judging a smaller vocabulary: the same text, as each of the two tokenizers splits it.

Predictions are compared wherever both begin a token. The chance that the original gives a token which is gone counts
for the first piece of it. What the further pieces cost shows in the bits.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.errors import RegraftError
from regraft.fitting.kl import Scores
from regraft.fitting.results import TextScore
from regraft.fitting.teachers import Teacher
from regraft.models.running.examples import DECODER, ENCODER, Batch, Example
from regraft.models.running.model import RunningModel
from regraft.models.running.walk import Prediction
from regraft.models.vocabulary import Vocabulary
from regraft.pruning.cuts import renumbering
from regraft.pruning.results import Lengthening

_CHECKED_TOKENS, _TOLERANCE = 24, 1e-3


class _Resplit(NamedTuple):
    example: Example
    pairs: list[tuple[int, int]]
    """The predictions that answer to each other: the index of each among the old example's, and among the new one's."""
    covered: int
    """So many of the old example's predictions are of text that still fits in the model's window."""


@dataclass(frozen=True, eq=False)
class Resplitting:
    original: RunningModel
    vocabulary: Vocabulary
    """The original's."""
    pruned: RunningModel
    kept: Sequence[int]

    def scores(self, teacher: Teacher) -> tuple[TextScore, Lengthening]:
        scores, bits = Scores(self.pruned.label, teacher.held_out_passages), [0.0, 0.0]
        resplit = [list(map(self._resplit, saved.batch.examples)) for saved in teacher.held_out]
        batches = [Batch(tuple(one.example for one in batch)) for batch in resplit]
        for saved, batch, given in zip(teacher.held_out, resplit, self.pruned.predict(batches), strict=True):
            wanted = saved.read(self.pruned.device)
            for number, (old, new) in enumerate(zip(saved.batch.examples, batch, strict=True)):
                theirs, ours = (one.rows[(one.owners == number).to(one.rows.device)] for one in (wanted, given))
                if self.original.can_generate:
                    bits[0] += _bits(theirs[: new.covered], old.targets or ())
                    bits[1] += _bits(ours, new.example.targets or ())
                if self._is_by_token:
                    theirs, ours = theirs[[at for at, _ in new.pairs]], ours[[at for _, at in new.pairs]]
                alone = Batch((Example(old.ids, passage=old.passage),))
                owners = torch.zeros(len(ours), dtype=torch.long)
                pair = (Prediction(alone, rows, owners, given.is_embedding) for rows in (ours, self._pooled(theirs)))
                scores.add(*pair)
        texts = [ids for example in teacher.split.held_out for ids in self._sequences(example).values()]
        more = sum(len(self._ids(ids)) for ids in texts) / sum(map(len, texts)) - 1
        return teacher.summary(scores), Lengthening(tokens=more, bits=bits[1] / bits[0] - 1 if bits[0] else None)

    def require_same_outputs(self) -> None:
        """On tokens that were kept. A class may make something of an id itself, as one that hashes it does."""
        rows = [token for token in self.kept if self.original.embeds(token)]
        ordinary = [token for token in rows if token not in self.vocabulary.added][-_CHECKED_TOKENS:]
        frame = self.vocabulary.frame
        ids = [*frame[:1], *ordinary, *frame[1:]][: self.original.encoder.window]
        sides = [ENCODER, *[DECODER] * (self.original.kind == "encoder-decoder")]
        wanted, given = (
            next(model.predict([Batch((Example(dict.fromkeys(sides, tokens)),))])).rows
            for model, tokens in ((self.original, ids), (self.pruned, self._ids(ids)))
        )
        wanted = wanted[:, rows] if self._predicts_tokens else wanted
        if not torch.allclose(wanted, given, rtol=0, atol=_TOLERANCE * float(wanted.std().nan_to_num(1))):
            raise RegraftError(
                f"A {self.original.architecture.class_name} gives other outputs for the same tokens once they have new "
                "ids, so its vocabulary cannot be cut."
            )

    @property
    def _is_by_token(self) -> bool:
        return self.original.kind not in ("classifier", "embedding")

    @property
    def _predicts_tokens(self) -> bool:
        return self.original.can_generate or self.original.kind == "masked"

    @cached_property
    def _numbers(self) -> dict[int, int]:
        return renumbering(self.kept)

    @cached_property
    def _first_pieces(self) -> Tensor:
        """The new id for each of the original's logits. A row that no token has gets -1."""
        firsts, rules = torch.full((self.original.vocabulary,), -1), self.pruned.tokenizer.backend_tokenizer.model
        for token, index in self.original.tokenizer.get_vocab().items():
            if index < len(firsts):
                firsts[index] = self._numbers[index] if index in self._numbers else rules.tokenize(token)[0].id
        return firsts.to(self.pruned.device)

    def _pooled(self, logits: Tensor) -> Tensor:
        if not self._predicts_tokens:
            return logits
        chances = logits.new_zeros(len(logits), self.pruned.vocabulary + 1)
        return chances.index_add_(1, self._first_pieces + 1, logits.softmax(-1))[:, 1:].log()

    def _ids(self, ids: Sequence[int]) -> list[int]:
        return [token for _, pieces in self._same_text(ids) for token in pieces]

    def _same_text(self, ids: Sequence[int]) -> Iterator[tuple[range, list[int]]]:
        """The shortest runs of the old tokens, each with the new ids that spell the same.

        Text whose tokens were all kept splits as before, so only other text is decoded and split again.
        """
        old, first = self.vocabulary, 0
        for run in (list(run) for _, run in groupby(ids, old.added.__contains__)):
            if self._numbers.keys() >= set(run):
                new, ends = [self._numbers[token] for token in run], [(n, n) for n in range(1, len(run))]
            else:
                text = old.tokenizer.decode(run, clean_up_tokenization_spaces=False)
                new = self.pruned.tokenizer(text, add_special_tokens=False, verbose=False).input_ids
                theirs = _ends(old.meanings[token] for token in run)
                ours = _ends(old.meanings[self.kept[token]] for token in new)
                ends = [(count, ours[end]) for end, count in theirs.items() if end in ours]
            for (start, begin), (stop, end) in pairwise([(0, 0), *ends, (len(run), len(new))]):
                if stop > start or end > begin:
                    yield range(first + start, first + stop), new[begin:end]
            first += len(run)

    def _sequences(self, example: Example) -> dict[str, list[int]]:
        """With the last token, which a model that generates predicts and does not read."""
        side = DECODER if DECODER in example.ids else ENCODER
        last = (example.targets or [])[-1:] if self.original.can_generate else []
        return example.ids | {side: example.ids[side] + last}

    def _resplit(self, example: Example) -> _Resplit:
        ids = {name: self._truncated(self._ids(old)) for name, old in example.ids.items()}
        side, shift = DECODER if DECODER in ids else ENCODER, int(self.original.can_generate)
        if example.positions is None and not self._is_by_token:
            return _Resplit(Example(ids, passage=example.passage), [], 0)
        # A model that generates is scored on the token after each position, and any other on the token at it.
        old = self._sequences(example)[side]
        positions = range(len(old)) if example.positions is None else example.positions
        rows = {position + shift: row for row, position in enumerate(positions)}
        new, scored, pairs, covered = list[int](), list[int](), list[tuple[int, int]](), 0
        for before, pieces in self._same_text(old):
            if len(new) + len(pieces) > self._longest + shift:
                break
            if before and pieces and before.start in rows and len(new) >= shift:
                pairs.append((rows[before.start], len(scored)))
                scored += range(len(new), len(new) + len(pieces))
            new, covered = new + pieces, covered + sum(at in rows for at in before)
        ids[side] = new[: max(len(new) - shift, 1)]
        targets = [new[at] for at in scored] if shift else None
        changed = replace(example, ids=ids, positions=[at - shift for at in scored], targets=targets, stops=frozenset())
        return _Resplit(changed, pairs, covered)

    @property
    def _longest(self) -> int:
        """Text that has grown may go beyond the usual window, but not beyond what the model reads."""
        longest = (self.original.longest_input if self._is_by_token else None) or self.original.encoder.window
        return longest - (self.original.kind == "encoder-decoder")  # A batch may pad the decoder's side by one.

    def _truncated(self, ids: list[int]) -> list[int]:
        return ids if len(ids) <= self._longest else [*ids[: self._longest - 1], ids[-1]]


def _ends(meanings: Iterable[bytes]) -> dict[bytes, int]:
    """The number of tokens that spell each start of a text. A tokenizer may put a space before all."""
    return {start.lstrip(b" "): count for count, start in enumerate(accumulate(meanings), 1)}


def _bits(logits: Tensor, targets: Sequence[int]) -> float:
    tokens = torch.tensor(targets[: len(logits)], dtype=torch.long, device=logits.device)
    return float(torch.nn.functional.cross_entropy(logits, tokens, reduction="sum")) / math.log(2)
