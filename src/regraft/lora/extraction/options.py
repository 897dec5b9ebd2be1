"""extract's options, checked."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from regraft.errors import RegraftError, refuse_if
from regraft.options import require_context, require_tokens


@dataclass(frozen=True)
class ExtractOptions:
    rank: int | None
    """None is auto."""
    exact: bool
    text: tuple[str, ...]
    max_tokens: int
    budget: int | None
    portable: bool
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    strict: bool
    dtype: str
    seed: int
    format: str | None = None
    context: int | None = None

    def __post_init__(self) -> None:
        require_tokens(self.max_tokens)
        require_context(self.context)
        clashes = {
            "--budget chooses the ranks, so leave out --rank.": self.budget and self.rank,
            "--budget gives each module its own rank, which --portable forbids.": self.budget and self.portable,
            "--exact cannot keep to a --budget.": self.exact and self.budget,
            "--exact keeps every change, so it cannot go with --include, --exclude or --portable.": self.exact
            and (self.include or self.exclude or self.portable),
        }
        refuse_if((message for message, clash in clashes.items() if clash), "These options do not go together")

    def as_options(self) -> dict[str, Any]:
        """As the receipt records them."""
        return asdict(self) | {"rank": self.rank or "auto"}

    def selects(self, names: Iterable[str]) -> bool:
        """Whether a parameter with these names (several if it is tied) is to be extracted."""
        names = list(names)
        included = not self.include or any(finds(pattern, names) for pattern in self.include)
        return included and not any(finds(pattern, names) for pattern in self.exclude)


def finds(pattern: str, names: Iterable[str]) -> bool:
    """A pattern is searched for in a parameter's name and in its module's, so that `q_proj$` works too."""
    return any(re.search(pattern, name) or re.search(pattern, name.rpartition(".")[0]) for name in names)


def parse_patterns(given: str | Sequence[str], option: str) -> tuple[str, ...]:
    patterns = (given,) if isinstance(given, str) else tuple(given)
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise RegraftError(f"{option} {pattern!r} is not a regular expression: {error}.") from None
    return patterns
