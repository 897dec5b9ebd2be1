"""The table of skills: how close each model is to each teacher, on the held-out part of that teacher's text."""

from typing import Literal

from regraft.results import Record

StepName = Literal["plain", "recipe", "layers", "full"]


class SkillScore(Record):
    """One model on one text."""

    divergence: float
    """The mean KL divergence from the teacher in nats, or for embeddings the mean of 1 − cosine."""
    exact: float | None = None
    """The share of the answers that greedy decoding reproduces, or for a classifier of the teacher's labels."""


class FitText(Record):
    teacher: str
    source: str
    """A file, or `self`."""
    is_base: bool
    importance: float
    passages: int
    held_out: int
    """So many of the passages are never fitted to."""
    tokens: int
    scores: list[SkillScore]
    """This teacher's score on each of the texts."""
    is_lost: bool = False
    """Whether the output lacks this skill."""


class FitStep(Record):
    name: StepName
    scores: list[SkillScore]
    """There is one for each text."""
    divergence: float | None
    """Their mean, weighted by the texts' importances."""
    score: float | None = None
    """What the function of `--score` gave."""
    kept: bool = True


class FitReport(Record):
    measure: Literal["kl", "cosine"]
    texts: list[FitText]
    steps: list[FitStep]
    trials: int = 0
    """The search tried so many recipes."""
    changed: int = 0
    """So many weights were refitted or distilled, and so differ from those that the recipe gives."""

    @property
    def final(self) -> FitStep:
        """The step that was written."""
        return [step for step in self.steps if step.kept][-1]
