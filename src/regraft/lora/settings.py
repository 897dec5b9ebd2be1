"""extract's options, checked."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from regraft.engine.options import parse_dtype
from regraft.errors import RegraftError


@dataclass(frozen=True)
class Settings:
    rank: int | None
    """None is auto."""
    include: tuple[str, ...]
    exclude: tuple[str, ...]
    strict: bool
    dtype: str
    seed: int

    @classmethod
    def checked(
        cls,
        rank: int | str,
        include: str | Sequence[str],
        exclude: str | Sequence[str],
        strict: bool,
        dtype: str | None,
        seed: int,
    ) -> "Settings":
        return cls(
            None if str(rank).lower() == "auto" else parse_rank(rank),
            _patterns(include, "--include"),
            _patterns(exclude, "--exclude"),
            strict,
            parse_dtype(dtype) or "float32",
            seed,
        )

    def selects(self, names: Iterable[str]) -> bool:
        """Whether a parameter with these names (several if it is tied) is to be extracted."""
        names = list(names)
        included = not self.include or any(finds(pattern, names) for pattern in self.include)
        return included and not any(finds(pattern, names) for pattern in self.exclude)


def finds(pattern: str, names: Iterable[str]) -> bool:
    """A pattern is searched for in a parameter's name and in its module's, so that `q_proj$` works too."""
    return any(re.search(pattern, name) or re.search(pattern, name.rpartition(".")[0]) for name in names)


def parse_rank(rank: int | str) -> int:
    if not str(rank).isdecimal() or int(rank) < 1:
        raise RegraftError(f"--rank must be auto or a whole number from 1 up, not {rank!r}.")
    return int(rank)


def _patterns(given: str | Sequence[str], option: str) -> tuple[str, ...]:
    patterns = (given,) if isinstance(given, str) else tuple(given)
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise RegraftError(f"{option} {pattern!r} is not a regular expression: {error}.") from None
    return patterns
