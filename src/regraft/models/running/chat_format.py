"""A passage as the text that a model reads, and where in that text the assistant speaks."""

import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, islice, takewhile
from typing import Any, NamedTuple

from regraft.data.conversations import Passage, Turn, fields_of, without_field
from regraft.errors import RegraftError

_MARK = "\ue000\ue001"  # Of private use, so that no text has it.
_PASSAGES_TRIED = 8
_Spelling = Callable[[Turn], dict[str, Any]]


class ScoredText(NamedTuple):
    text: str
    spans: list[range]
    """The characters that the assistant says."""


@dataclass(frozen=True, eq=False)
class ChatFormat:
    label: str
    tokenizer: Any

    def applies_to(self, passage: Passage) -> bool:
        return passage.is_chat and bool(self.tokenizer.chat_template)

    def rendered(self, passage: Passage, *, to_be_answered: bool = False) -> str:
        if self.applies_to(passage):
            return self._templated(passage, self._spelling(passage), to_be_answered)
        return passage.separator.join([*self._plain_turns(passage), *[""] * to_be_answered])

    def scored_texts(self, passage: Passage) -> list[ScoredText]:
        """The whole passage, and before it the conversation up to each answer that the template later rewrites.

        Templates for reasoning models cut the thoughts from all answers but the last.
        """
        answers = [index for index, turn in enumerate(passage.turns) if turn.role == "assistant"]
        if not self.applies_to(passage):
            turns = self._plain_turns(passage)
            starts = [0, *accumulate(len(turn) + len(passage.separator) for turn in turns)]
            spans = [range(starts[index], starts[index] + len(turns[index])) for index in answers]
            return [ScoredText(passage.separator.join(turns), spans)]
        spelling = self._spelling(passage)
        whole, rewritten = ScoredText(self._templated(passage, spelling), []), []
        for index in answers:
            text, span = self._last_answer(passage.up_to(index + 1), spelling)
            if whole.text.startswith(text[: span.stop]):
                whole.spans.append(span)
            else:
                rewritten.append(ScoredText(text, [span]))
        return [*rewritten, whole]

    def unused_fields(self, passages: Sequence[Passage]) -> Iterator[str]:
        """The fields of rows and of messages that make no difference to what the model reads."""
        for name in dict.fromkeys(name for passage in passages for name in fields_of(passage)):
            having = islice((passage for passage in passages if name in fields_of(passage)), _PASSAGES_TRIED)
            with suppress(RegraftError):  # A template that fails without it uses it.
                if all(self._reads_alike(passage, without_field(passage, name)) for passage in having):
                    yield name

    def ignores_calls(self, passage: Passage) -> bool:
        return self.applies_to(passage) and self._spelling(passage) is _calls_as_text

    def _reads_alike(self, first: Passage, second: Passage) -> bool:
        asks = first.is_prompt
        return self.rendered(first, to_be_answered=asks) == self.rendered(second, to_be_answered=asks)

    def _plain_turns(self, passage: Passage) -> list[str]:
        """The model is given its start token, so one that the text has already is taken off."""
        first, *rest = [turn.text for turn in passage.turns] or [""]
        for token in filter(None, (self.tokenizer.bos_token, self.tokenizer.cls_token)):
            first = first.removeprefix(token)
        return [first, *rest]

    def _last_answer(self, passage: Passage, spelling: _Spelling) -> tuple[str, range]:
        """The answer is what differs from the same conversation with a mark in its place."""
        text = self._templated(passage, spelling)
        marked = replace(passage, turns=(*passage.turns[:-1], Turn("assistant", _MARK)))
        before, found, after = self._templated(marked, spelling).partition(_MARK)
        start = _common_length(before, text)
        stop = len(text) - _common_length(after[::-1], text[start:][::-1])
        return text, range(start, stop if found else start)

    def _spelling(self, passage: Passage) -> _Spelling:
        """Templates disagree on how they take a tool call, and some take none. It must be seen in the text."""
        if not any(turn.calls for turn in passage.turns):
            return _as_given
        for spelling in (_as_given, _without_empty_content, _arguments_as_json):
            with suppress(RegraftError):
                if self._templated(passage, spelling) != self._templated(passage, _without_calls):
                    return spelling
        return _calls_as_text

    def _templated(self, passage: Passage, spelling: _Spelling, to_be_answered: bool = False) -> str:
        given = json.loads(passage.variables or "{}")
        variables = {name: value for name, value in given.items() if name not in self._reserved}
        try:
            text: str = self.tokenizer.apply_chat_template(
                list(map(spelling, passage.turns)), tokenize=False, add_generation_prompt=to_be_answered, **variables
            )
        except Exception as error:  # A template can raise whatever it likes.
            raise RegraftError(f"The chat template of {self.label} refuses a conversation: {error}") from error
        return text

    @cached_property
    def _reserved(self) -> set[str]:
        """A column of one of these names would be taken for an option, or would replace a special token."""
        options = set(inspect.signature(self.tokenizer.apply_chat_template).parameters) - {"tools", "documents"}
        return {*options, *self.tokenizer.special_tokens_map, "self", "messages", "conversations"}


def _common_length(first: str, second: str) -> int:
    return sum(1 for _ in takewhile(bool, map(str.__eq__, first, second)))


def _as_given(turn: Turn) -> dict[str, Any]:
    return turn.message


def _without_calls(turn: Turn) -> dict[str, Any]:
    return {name: value for name, value in turn.message.items() if name != "tool_calls"}


def _without_empty_content(turn: Turn) -> dict[str, Any]:
    return turn.message | ({"content": turn.content or None} if turn.calls else {})


def _arguments_as_json(turn: Turn) -> dict[str, Any]:
    message = _without_empty_content(turn)
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return message


def _calls_as_text(turn: Turn) -> dict[str, Any]:
    return _without_calls(turn) | {"content": turn.text}
