"""What `prune` is asked to keep. Reading it needs no torch."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from regraft import wording
from regraft.data.text import Text
from regraft.errors import RegraftError

_AMOUNT = re.compile(r"(?P<count>[0-9]{1,12})|(?P<percent>[0-9]{0,12}\.?[0-9]+) ?%|(?P<share>0?\.[0-9]+|1\.0+)")


@dataclass(frozen=True)
class Amount:
    """A count, or a share of what there is."""

    option: str
    typed: str
    count: int | None
    share: float = 0.0

    def among(self, allowed: range, reason: str) -> int:
        """`allowed` ends with all that there is. A share goes to the nearest of them, and a count must be one."""
        wanted = round(self.share * allowed[-1]) if self.count is None else self.count
        if self.count is None and self.share <= 1 and wanted >= allowed[0]:
            return min(allowed, key=lambda count: (abs(count - wanted), -count))
        if self.count is None or wanted not in allowed:
            raise self.refusal(allowed, reason)
        return wanted

    def refusal(self, allowed: range, reason: str) -> RegraftError:
        return RegraftError(f"{self.option} {self.typed} cannot be kept: {reason}. Keep {_in_words(allowed)}.")


@dataclass(frozen=True)
class PruneRequest:
    experts: Amount | None
    layers: Amount | None
    vocabulary: Amount | None
    texts: Sequence[Text | None]
    max_tokens: int
    context: int | None
    shard_size: int


def parse_amount(amount: int | float | str | None, option: str) -> Amount | None:
    if amount is None:
        return None
    if not (match := _AMOUNT.fullmatch(typed := str(amount).strip())):
        raise RegraftError(f"{option} is what to keep: a count such as 24, or a share such as 75%, not {amount!r}.")
    if match["count"]:
        return Amount(option, typed, int(typed))
    return Amount(option, typed, None, float(match["share"] or float(match["percent"]) / 100))


def _in_words(allowed: range) -> str:
    if len(allowed) == 1:
        return f"all {allowed[0]:,}"
    if allowed.step == 1:
        return f"{allowed[0]:,} to {allowed[-1]:,}"
    if len(allowed) > 6:
        return f"{allowed[0]:,} to {allowed[-1]:,}, in steps of {allowed.step}"
    return f"{wording.listing(map(str, allowed[:-1]), 6)} or {allowed[-1]}"
