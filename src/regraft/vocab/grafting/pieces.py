"""Spelling a new token with the base's tokens."""

from collections.abc import Sequence
from typing import Any

from regraft.data.token_lists import Listed
from regraft.errors import refuse_if
from regraft.vocab.results import MappedToken
from regraft.vocab.vocabulary import Vocabulary


class Speller:
    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, rows: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._known = vocabulary.by_meaning(rows)
        self._usable = range(min(rows, len(vocabulary)))

    def spell(self, meanings: Sequence[bytes]) -> list[list[int]]:
        """The tokenizer's own pieces, unless it cannot be made to keep to the bytes.

        It may put a space first or drop one, and it takes no part of a character. Then the longest tokens are used.
        """
        texts = [meaning.decode(errors="ignore") for meaning in meanings]
        encoded = self._tokenizer(texts, add_special_tokens=False).input_ids if texts else []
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
    found: dict[int, MappedToken] = {}
    problems = []
    for (token, text), pieces in zip(listed.content.items(), spelt, strict=True):
        if (index := by_spelling.get(token, by_meaning.get(token.encode()))) is None:
            problems.append(f"{token!r} is not a token of the new tokenizer.")
        elif not pieces:
            problems.append(f"The base has no tokens for {text!r}, the text of {token!r}.")
        elif index in found:
            problems.append(f"{token!r} is the same token as {found[index].token!r}. Keep one.")
        else:
            found[index] = MappedToken(id=index, token=str(donor.tokens[index]), text=text, pieces=pieces)
    refuse_if(problems, f"{listed.label} cannot be used")
    return list(found.values())
