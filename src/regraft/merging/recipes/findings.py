"""What is wrong with a recipe, gathered so that one message lists it all."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches

from regraft import wording
from regraft.errors import refuse_if


@dataclass
class Findings:
    summary: str
    lenient: bool = False
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def refuse(self, problem: str) -> None:
        self.problems.append(problem)

    def doubt(self, problem: str) -> None:
        """Something that mergekit ignores. It is a mistake as a rule, and `--lenient` lets it pass."""
        (self.warnings if self.lenient else self.problems).append(problem)

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)

    def stop_at_problems(self) -> None:
        refuse_if(dict.fromkeys(self.problems), self.summary)


def nearest(typed: object, valid: Iterable[str]) -> str:
    """A sentence that points to what was probably meant."""
    names = list(valid)
    if close := get_close_matches(str(typed).lower()[:100], names, n=1):
        return f"Did you mean {close[0]}?"
    return f"The choices are {wording.listing(names, 24)}." if names else "There is none to choose."
