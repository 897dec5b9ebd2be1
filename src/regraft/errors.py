"""The errors that regraft raises for input it refuses."""

from collections.abc import Iterable

_PROBLEMS_SHOWN = 20


class RegraftError(Exception):
    """An input or option was refused, and nothing was written.

    `summary` says what could not be done, and `problems` holds every cause, each with its remedy.
    """

    def __init__(self, summary: str, problems: Iterable[str] = ()) -> None:
        self.summary = summary
        self.problems = tuple(problems)
        super().__init__(summary, self.problems)

    def __str__(self) -> str:
        total = len(self.problems)
        lines = [f"{self.summary} ({total} problems)" if total > 1 else self.summary]
        lines += self.problems[:_PROBLEMS_SHOWN]
        if total > _PROBLEMS_SHOWN:
            lines.append(f"... and {total - _PROBLEMS_SHOWN} more")
        return "\n  ".join(lines)


class DamagedFileError(RegraftError):
    """A file is cut short or garbled. `cause` says so without the remedy, which suits only an input."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} Download it again.")
        self.cause, self.args = cause, (cause,)


def refuse_if(problems: Iterable[str], summary: str) -> None:
    """Raise all the problems as one error, if there are any."""
    if listed := tuple(problems):
        raise RegraftError(summary, listed)
