"""Cutting text and conversations into passages that a model can take. No character is changed."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from regraft.data.conversations import Passage, Turn

CHARACTERS_PER_TOKEN = 4
"""In usual prose."""
MOST_CHARACTERS_PER_TOKEN = 12
SHORTEST, LONGEST = 60, 1200
"""The characters that are scored in a passage of prose."""
# From the best place for a cut to the worst: between paragraphs, lines, sentences and words.
_CUTS = [re.compile(f"(?s).*{place}") for place in (r"\n\s*\n", r"\n", r"[.!?。](?=\s)", r"\S(?=\s)")]


def pieces(chunks: Iterable[str], size: int) -> Iterator[str]:
    """Running text in pieces of at most `size` characters, which join to the very same text."""
    rest = ""
    for chunk in chunks:
        text, start = rest + chunk, 0
        while len(text) - start > size:
            matches = (cut.match(text, start + size // 2, start + size) for cut in _CUTS)
            end = next((match.end() for match in matches if match), start + size)
            yield text[start:end]
            start = end
        rest = text[start:]
    if rest:
        yield rest


def prose(chunks: Iterable[str], size: int, context: int = 0) -> Iterator[Passage]:
    """Passages that score `size` characters each. With `context`, each first reads so many of those before it."""
    before = ""
    for piece in pieces(chunks, size):
        if piece.strip():
            yield Passage.of(piece, before)
        before = (before + piece)[-context:] if context else ""


def bounded(passage: Passage, most: int) -> Iterator[Passage]:
    """A conversation in parts of about `most` characters at most, since tokenizing takes memory by the character.

    Of a prompt only the end is kept, which is all that a model's window holds. A long answer goes on as prose.
    """
    if passage.characters <= most:
        yield passage
        return
    system = tuple(_end_of(turn, most) for turn in passage.turns[:1] if turn.role == "system")
    turns: list[Turn] = []
    size = 0
    for turn in passage.turns[len(system) :]:
        if size > most and turn.role == "user" and turns[-1].role == "assistant":
            yield replace(passage, turns=(*system, *turns))
            turns, size = [], 0
        if turn.role == "assistant" and len(turn.content) + len(turn.fields) > most:
            parts = pieces([turn.text], LONGEST)
            yield replace(passage, turns=(*system, *turns, Turn(turn.role, next(parts, ""))), is_cut=True)
            yield from (Passage.of(part) for part in parts if part.strip())
            turns, size = [], 0
        else:
            turns.append(_end_of(turn, most))
            size += len(turn.content) + len(turn.fields)
    if turns:
        yield replace(passage, turns=(*system, *turns))


def _end_of(turn: Turn, most: int) -> Turn:
    return replace(turn, content=turn.content[-most:])
