"""What every fit returns: how close each model is to each teacher, on the held-out part of that teacher's text."""

from typing import Literal

from regraft.results import Record

Verdict = Literal["kept", "lost", "unclear"]


class TextScore(Record):
    """One model on one text."""

    divergence: float
    """The mean KL divergence from the teacher in nats, or for embeddings the mean of 1 − cosine."""
    interval: tuple[float, float] | None = None
    p99: float | None = None
    """The divergence that one prediction in a hundred exceeds."""
    top1_agreement: float | None = None
    exact: float | None = None
    """The share of the answers that greedy decoding reproduces, or for a classifier of the teacher's labels."""
    exact_interval: tuple[float, float] | None = None
    kinds: dict[str, "TextScore"] = {}
    """For a model's own text, the score on each kind of it."""


class FitText(Record):
    teacher: str
    source: str
    """A file, or `self`."""
    is_base: bool = False
    importance: float = 1
    """A text that counts 0 is only judged by."""
    passages: int
    held_out: int
    """So many of the passages are never fitted to."""
    tokens: int
    held_out_kinds: dict[str, int] = {}
    """For a model's own text, how many of those passages are of each kind."""
    scores: list[TextScore] = []
    """Where there are several teachers, this one's score on each of the texts."""
    verdict: Verdict | None = None
    """Whether the output has this teacher's skill. It is `unclear` if there was too little text to tell."""
    evidence: str | None = None


class FitStep(Record):
    name: str
    scores: list[TextScore]
    """There is one for each text."""
    divergence: float | None
    """Their mean, weighted by the texts' importances."""
    score: float | None = None
    """What the function of `--score` gave."""
    kept: bool = True


class FitCost(Record):
    """An estimate, from one timed block."""

    steps: list[str]
    seconds: float
    memory: int
    scratch: int


class FitReport(Record):
    measure: Literal["kl", "cosine"] = "kl"
    texts: list[FitText] = []
    steps: list[FitStep] = []
    """The start, and then each step. A dry run has none."""
    trials: int = 0
    """The search tried so many candidates."""
    cost: FitCost | None = None
    """Only a dry run has it."""
    changed: int = 0
    """So many tensors were fitted."""

    @property
    def final(self) -> FitStep:
        """The step that was written."""
        return [step for step in self.steps if step.kept][-1]
