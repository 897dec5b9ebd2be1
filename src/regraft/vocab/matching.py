"""Which of the donor's tokens the base has too, and how the base spells the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from regraft.data.token_lists import Listed
from regraft.errors import refuse_if
from regraft.models.vocabulary import ROLES, Vocabulary
from regraft.vocab.results import MappedToken

Ids = NDArray[np.int64]
NEW = -1


@dataclass(frozen=True, eq=False)
class Matching:
    base: Vocabulary
    donor: Vocabulary
    by_bytes: Ids
    """For each of the donor's ids, the base's that stands for the same bytes, or NEW."""
    by_role: dict[int, int]
    shadowed: list[int]
    """Second spellings of a token. Given its row, they would take half of its probability."""
    mapped: tuple[MappedToken, ...] = ()

    @classmethod
    def of(cls, base: Vocabulary, donor: Vocabulary, base_rows: int) -> "Matching":
        """A token that is beyond the base's rows has nothing to share."""
        known, preferred = base.by_meaning(base_rows), donor.by_meaning()
        # A second spelling matches only its like: `<0x41>` takes the base's `<0x41>`, while `A` takes `A`.
        seconds = {base.tokens[index]: index for index in base.used_ids if index < base_rows}
        seconds = {token: index for token, index in seconds.items() if known[base.meanings[index]] != index}
        by_bytes, shadowed = np.full(donor.size, NEW), []
        for index in donor.used_ids:
            meaning = donor.meanings[index]
            if preferred[meaning] == index:
                by_bytes[index] = known.get(meaning, NEW)
            elif (twin := seconds.get(donor.tokens[index])) is not None:
                by_bytes[index] = twin
            else:
                shadowed.append(index)
        by_role: dict[int, int] = {}
        for role in ROLES:
            donor_id, source = donor.roles.get(role), base.id_for(role)
            if donor_id is None or source is None or source >= base_rows or by_bytes[donor_id] != NEW:
                continue
            # GPT-2's one special token plays every role. With its row, `<unk>` would be written in place of the end.
            if role not in ("unk", "pad") or source != base.id_for("eos"):
                by_role.setdefault(donor_id, source)
        return cls(base, donor, by_bytes, by_role, shadowed)

    def with_mapped(self, mapped: list[MappedToken]) -> "Matching":
        by_bytes, named = self.by_bytes.copy(), {token.id for token in mapped}
        by_bytes[list(named)] = NEW
        by_role = {donor_id: source for donor_id, source in self.by_role.items() if donor_id not in named}
        return replace(self, by_bytes=by_bytes, by_role=by_role, mapped=tuple(mapped))

    @cached_property
    def sources(self) -> Ids:
        """For each of the donor's ids, the base's row that it copies, or NEW."""
        sources = self.by_bytes.copy()
        for donor_id, source in self._borrowed.items():
            sources[donor_id] = source
        return sources

    @cached_property
    def shared(self) -> Ids:
        return np.flatnonzero(self.sources != NEW)

    @cached_property
    def new(self) -> Ids:
        return np.setdiff1d(np.array(self.donor.used_ids, np.int64), self.shared)

    @property
    def role_names(self) -> dict[str, str]:
        return {
            str(self.donor.tokens[donor_id]): str(self.base.tokens[source]) for donor_id, source in self.by_role.items()
        }

    def counterpart(self, base_id: int) -> int | None:
        """The donor's token that has this row of the base."""
        return self._counterparts.get(base_id)

    @cached_property
    def _borrowed(self) -> dict[int, int]:
        return {token.id: token.pieces[0] for token in self.mapped if len(token.pieces) == 1} | self.by_role

    @cached_property
    def _counterparts(self) -> dict[int, int]:
        borrowed = {source: donor_id for donor_id, source in reversed(self._borrowed.items())}
        return borrowed | {source: donor_id for donor_id, source in enumerate(self.by_bytes.tolist()) if source != NEW}


class Speller:
    """Spells bytes with the base's tokens, of which only the first `rows` have an embedding."""

    def __init__(self, vocabulary: Vocabulary, rows: int) -> None:
        self._vocabulary = vocabulary
        self._known = vocabulary.by_meaning(rows)
        self._usable = range(min(rows, vocabulary.size))

    def spell(self, meanings: Sequence[bytes]) -> list[list[int]]:
        """The tokenizer's own pieces, unless it cannot be made to keep to the bytes.

        It may put a space first or drop one, and it takes no part of a character. Then the longest tokens are used.
        """
        texts = [meaning.decode(errors="ignore") for meaning in meanings]
        encoded = self._vocabulary.tokenizer(texts, add_special_tokens=False).input_ids if texts else []
        unknown = self._vocabulary.roles.get("unk")
        spelt = []
        for meaning, ids in zip(meanings, encoded, strict=True):
            usable = [index for index in ids if index in self._usable]
            if b"".join(self._vocabulary.meanings[index] for index in usable) != meaning:
                usable = self._longest_first(meaning) or [index for index in usable if index != unknown]
            spelt.append(usable)
        return spelt

    def _longest_first(self, meaning: bytes) -> list[int]:
        pieces = []
        while meaning:
            length = next((length for length in range(len(meaning), 0, -1) if meaning[:length] in self._known), 0)
            if not length:
                return []
            pieces.append(self._known[meaning[:length]])
            meaning = meaning[length:]
        return pieces


def mapped_tokens(listed: Listed[dict[str, str]], donor: Vocabulary, speller: Speller) -> list[MappedToken]:
    """A token is named as its tokenizer spells it, or else by its text."""
    by_spelling, by_meaning = {token: index for index, token in enumerate(donor.tokens)}, donor.by_meaning()
    spelt = speller.spell([text.encode() for text in listed.content.values()])
    mapped: dict[int, MappedToken] = {}
    problems = []
    for (token, text), pieces in zip(listed.content.items(), spelt, strict=True):
        if (index := by_spelling.get(token, by_meaning.get(token.encode()))) is None:
            problems.append(f"{token!r} is not a token of the new tokenizer.")
        elif not pieces:
            problems.append(f"The base has no tokens for {text!r}, the text of {token!r}.")
        elif index in mapped:
            problems.append(f"{token!r} is the same token as {mapped[index].token!r}. Keep one.")
        else:
            mapped[index] = MappedToken(id=index, token=str(donor.tokens[index]), text=text, pieces=pieces)
    refuse_if(problems, f"{listed.label} cannot be used")
    return list(mapped.values())
