"""What is wrong with a recipe, gathered so that one message lists it all."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches

from regraft import wording
from regraft.errors import refuse_if


@dataclass
class RecipeProblems:
    summary: str
    lenient: bool = False
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def refuse(self, problem: str) -> None:
        self.problems.append(problem)

    def doubt(self, problem: str) -> None:
        """Something that mergekit ignores. It is a mistake as a rule, and `--lenient` lets it pass."""
        if self.lenient:
            self.warnings.append(problem)
        else:
            self.problems.append(f"{problem} (--lenient lets this pass.)")

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)

    def stop_at_problems(self) -> None:
        refuse_if(dict.fromkeys(self.problems), self.summary)


@dataclass(frozen=True)
class Remarks:
    """What is true of many tensors is said once, with some of their names."""

    _tensors: dict[tuple[bool, str], dict[str, None]] = field(default_factory=dict)

    def refuse(self, problem: str, tensor: str) -> None:
        self._tensors.setdefault((True, problem), {})[tensor] = None

    def warn(self, warning: str, tensor: str) -> None:
        self._tensors.setdefault((False, warning), {})[tensor] = None

    def hand_to(self, findings: RecipeProblems) -> None:
        for (is_problem, sentence), tensors in self._tensors.items():
            cause, stop, remedy = sentence.rstrip(".").partition(". ")
            said = f"{cause}: {wording.listing(tensors, 2)}{stop}{remedy}."
            (findings.problems if is_problem else findings.warnings).append(said)


def nearest(typed: object, valid: Iterable[str]) -> str:
    """A sentence that points to what was probably meant."""
    names = list(valid)
    if close := get_close_matches(str(typed).lower()[:100], names, n=1):
        return f"Did you mean {close[0]}?"
    return f"The choices are {wording.listing(names, 24)}." if names else "There is none to choose."
