"""What is wrong with a recipe, gathered so that one message lists it all."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches

from regraft import wording
from regraft.errors import refuse_if


@dataclass
class RecipeProblems:
    summary: str
    lenient: bool = False
    warnings: list[str] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)

    def refuse(self, problem: str) -> None:
        self.refusals.append(problem)

    def refuse_unless_lenient(self, problem: str) -> None:
        """Report something that mergekit ignores, and that is a mistake as a rule."""
        if self.lenient:
            self.warnings.append(problem)
        else:
            self.refusals.append(f"{problem} (--lenient lets this pass.)")

    def warn(self, warning: str) -> None:
        self.warnings.append(warning)

    def raise_if_any(self) -> None:
        refuse_if(dict.fromkeys(self.refusals), self.summary)


@dataclass(frozen=True)
class TensorMessages:
    """What is true of many tensors is said once, with some of their names."""

    _tensors: dict[tuple[str, str], dict[str, None]] = field(default_factory=dict)

    def add(self, cause: str, tensor: str, remedy: str = "") -> None:
        self._tensors.setdefault((cause, remedy), {})[tensor] = None

    def __iter__(self) -> Iterator[str]:
        for (cause, remedy), tensors in self._tensors.items():
            yield f"{cause}: {wording.listing(tensors, 2)}. {remedy}".rstrip()


def nearest(typed: object, valid: Iterable[str]) -> str:
    """Return a sentence that points to what was probably meant."""
    names = list(valid)
    if close := get_close_matches(str(typed).lower()[:100], names, n=1):
        return f"Did you mean {close[0]}?"
    return f"The choices are {wording.listing(names, 24)}." if names else "There is none to choose."
