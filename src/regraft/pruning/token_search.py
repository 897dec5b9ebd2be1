"""Which tokens stay: those that the text needs most.

Held-out passages are the user's text too, so their tokens stay as well. Those passages could then show no loss, so the
figures are those of the vocabulary that is chosen without them.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from statistics import fmean

import numpy as np

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.errors import RegraftError
from regraft.fitting.cost import Cost, Forecast
from regraft.fitting.results import FitStep
from regraft.fitting.teachers import Teacher
from regraft.models.running.examples import Example
from regraft.models.vocabulary import Vocabulary
from regraft.pruning.cuts import Cut
from regraft.pruning.request import Amount
from regraft.pruning.resplitting import Resplitting
from regraft.pruning.results import KeptTokens
from regraft.pruning.search import Search, Trials
from regraft.pruning.tokens import Counts, Tokens

_COUNTED_TOKENS = 1_000_000
"""Of each text. Counting runs no model, so it reads far more than a fit does."""
_BYTES_PER_TOKEN = 1500
"""What the tokenizers and their files take."""


class TokenSearch(Search):
    title = "choosing the tokens"
    kept: KeptTokens

    def __init__(self, tokens: Tokens, amount: Amount) -> None:
        self.tokens, self.kept = tokens, KeptTokens(kept=tokens.kept(amount), of=len(tokens.ids))
        self._without_text = tokens.best(np.zeros(tokens.vocabulary.size, np.int64), self.kept.kept)

    def cost(self, forecast: Forecast) -> Cost:
        seconds, memory, *_ = forecast.judging()
        return Cost(seconds, memory + _BYTES_PER_TOKEN * self.kept.of)

    def outline(self, checkpoint: Checkpoint) -> Cut:
        cut, old = self.tokens.cut(checkpoint, self._without_text), self.tokens.vocabulary
        new = Vocabulary(cut.applied_to(checkpoint), self.tokens.work.classes.tokenizer)
        if new.tokens != [old.tokens[token] for token in self._without_text if token < old.size]:
            name = type(old.tokenizer).__name__
            raise RegraftError(f"A {name} gives some tokens fixed ids, so {checkpoint.label} must keep them all.")
        return cut

    def require_same_outputs(self, trials: Trials) -> None:
        """It depends on the class and not on the choice, so it is known before the work."""
        original = self.tokens.model
        cut = self.tokens.cut(original.view.checkpoint, self._without_text)
        with trials.started(cut.applied_to(original.view.checkpoint)) as model:
            Resplitting(original, self.tokens.vocabulary, model, self._without_text).require_same_outputs()

    def chosen(self, checkpoint: Checkpoint, trials: Trials) -> Cut:
        self._counts = sum(map(self._counts_in, trials.teachers), self._counted([]))
        return self.tokens.cut(checkpoint, self.tokens.best(self._counts, self.kept.kept))

    def judged(self, checkpoint: Checkpoint, trials: Trials, general: Teacher) -> FitStep:
        """`checkpoint` still has all its tokens."""
        held_out = self._counted(_ids_in(example) for one in trials.teachers for example in one.split.held_out)
        kept = self.tokens.best(self._counts - held_out, self.kept.kept)
        with trials.started(self.tokens.cut(checkpoint, kept).applied_to(checkpoint)) as model:
            judge = Resplitting(self.tokens.model, self.tokens.vocabulary, model, kept)
            scores, lengthening = zip(*map(judge.scores, [*trials.teachers, general]), strict=True)
        self.kept = self.kept.model_copy(update={"lengthening": list(lengthening)})
        return FitStep(name="vocabulary", scores=list(scores), divergence=fmean(one.divergence for one in scores[:-1]))

    def _counts_in(self, teacher: Teacher) -> Counts:
        """Only the fit's sample has what the model wrote itself."""
        model, split = teacher.model, teacher.split
        passages = teacher.text.sample(_COUNTED_TOKENS, teacher.work.seed)[0] if teacher.text else []
        texts = map(model.encoder.format.rendered, passages)
        whole = self._counted(model.tokenizer(text, verbose=False).input_ids for text in texts)
        return np.maximum(whole, self._counted(map(_ids_in, [*split.fitting, *split.held_out])))

    def _counted(self, sequences: Iterable[Sequence[int]]) -> Counts:
        size = self.tokens.vocabulary.size
        return np.bincount(np.fromiter(chain.from_iterable(sequences), np.int64), minlength=size)[:size]


def _ids_in(example: Example) -> list[int]:
    """Its targets are among its ids, but for the last one and those that a mask hides."""
    ids = list(chain.from_iterable(example.ids.values()))
    return [*ids, *(Counter(example.targets or ()) - Counter(ids)).elements()]
