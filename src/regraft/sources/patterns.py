"""Regular expressions from a downloaded file, which may cost neither much time nor much memory."""

import math
import re
from functools import lru_cache

import regex

from regraft.errors import RegraftError

_LONGEST = 100_000
_MOST_REPEATS = 10_000
_SECONDS = 1.0


def checked(pattern: str) -> str:
    """For pydantic. PEFT reads it with `re`, so that decides what is valid."""
    if len(pattern) > _LONGEST:
        raise ValueError(f"a pattern may have {_LONGEST:,} characters at most")
    # Compiling unrolls counted repeats, and nested ones multiply.
    if math.prod(max(int(count), 1) for count in re.findall(r"\{\s*0*([0-9]{1,6})", pattern)) > _MOST_REPEATS:
        raise ValueError(f"the counted repeats of a pattern may come to {_MOST_REPEATS:,} at most")
    try:
        re.compile(f"(.*\\.)?({pattern})$")
        _compiled(pattern)
    except (re.error, regex.error, RecursionError, OverflowError) as error:
        raise ValueError(f"{pattern!r:.200} is not a regular expression ({error})") from None
    return pattern


def search(pattern: str, name: str) -> "regex.Match[str] | None":
    try:
        return _compiled(pattern).search(name, timeout=_SECONDS)
    except TimeoutError:
        raise RegraftError(
            f"The pattern {pattern!r:.200} in the adapter's config takes over {_SECONDS:g} s on {name}. Simplify it."
        ) from None
    except regex.error as error:
        raise RegraftError(f"The pattern {pattern!r:.200} in the adapter's config cannot be used: {error}.") from None


@lru_cache(maxsize=8192)
def _compiled(pattern: str) -> "regex.Pattern[str]":
    return regex.compile(pattern)
