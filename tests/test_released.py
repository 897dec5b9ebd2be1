"""Programs keep working: names, signatures, flags and the keys of results may be added to, and never changed."""

from pathlib import Path

import pytest
import released

RELEASED = set((Path(__file__).parent / "frozen" / "surface.txt").read_text(encoding="utf-8").splitlines())


def breaks(before, now):
    """What is gone, and what an existing function or command has begun to demand."""
    gone = {line for line in before - now if not line.endswith(" required")}
    known = {_subject(line) for line in before if line.startswith(("argument", "flag"))}
    return sorted(gone | {line for line in now - before if line.endswith(" required") and _subject(line) in known})


def _subject(line):
    return line.split(" = ")[0].rsplit(" ", 2)[0]


def test_what_was_released_is_still_there():
    assert breaks(RELEASED, set(released.surface())) == []


@pytest.mark.parametrize(
    ("changed", "is_break"),
    [
        (lambda a, b=1, *, c=2, d=3: None, False),
        (lambda a=0, b=1, *, c=2: None, False),
        (lambda a, b=1: None, True),
        (lambda a, b=5, *, c=2: None, True),
        (lambda a, *, b=1, c=2: None, True),
        (lambda a, c=2, b=1: None, True),
        (lambda a, b=1, *, c=2, d: None, True),
    ],
)
def test_only_additions_pass(changed, is_break):
    before = set(released.parameters_of("f", lambda a, b=1, *, c=2: None))
    assert bool(breaks(before, set(released.parameters_of("f", changed)))) == is_break
