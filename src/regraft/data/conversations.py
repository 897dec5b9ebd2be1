"""A row of any usual shape as one passage: a text, or a whole conversation with all that its chat template may read."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from regraft import wording
from regraft.data.tables import BadRow, Row, is_blank, lowered, unpacked

_CHATS = ("messages", "conversations", "conversation", "chat", "dialogue")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem", "input", "inputs")
_ANSWERS = ("completion", "answer", "response", "output", "outputs", "target", "targets", "solution", "chosen")
_TEXTS = ("text", "content", "code", "document", "body")
COLUMNS = (*_CHATS, *_PROMPTS, *_TEXTS, "chosen")
"""A row that has one of these has a known shape."""

_BESIDE_PROMPT = ("input", "context")
_SYSTEMS = ("system", "system_prompt")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "chatgpt": "assistant"}
_ROLES |= dict.fromkeys(("observation", "function_response", "function-response"), "tool")
_CALLING_ROLES = ("function_call", "function-call", "tool_call")
_BETWEEN_TURNS = "\n\n"


@dataclass(frozen=True)
class Turn:
    role: str
    content: str
    fields: str = ""
    """The message's other fields, such as its `tool_calls`, as JSON."""

    @property
    def message(self) -> dict[str, Any]:
        """As a chat template takes it."""
        return {"role": self.role, "content": self.content, **json.loads(self.fields or "{}")}

    @property
    def calls(self) -> list[dict[str, Any]]:
        """The name and the arguments of each tool that it calls."""
        return [call["function"] for call in self.message.get("tool_calls", ())] if self.fields else []

    @property
    def text(self) -> str:
        """The content and then the calls, in the form that most models use where no template gives one."""
        calls = (f"<tool_call>\n{_as_json(call)}\n</tool_call>" for call in self.calls)
        return "\n".join(filter(None, (self.content, *calls)))


@dataclass(frozen=True)
class Passage:
    """A text or a conversation. A model is scored on what the assistant says, and reads the rest as context."""

    turns: tuple[Turn, ...]
    is_chat: bool = False
    """Whether it goes through the chat template of a model that has one."""
    separator: str = ""
    """What stands between the turns otherwise."""
    variables: str = ""
    """The row's other fields, such as its `tools`, as JSON."""
    generated: tuple[int, ...] = ()
    """The ids of the last turn, if a model generated it."""
    is_sampled: bool = False
    """Whether that turn was drawn at random, so that no model can be expected to reproduce it."""
    is_cut: bool = False
    """Whether the last turn goes on in another passage."""
    kind: str = ""
    """For text that a model wrote, what it was asked for, such as code."""

    @classmethod
    def of(cls, text: str, context: str = "") -> "Passage":
        return cls((Turn("user", context),) * bool(context) + (Turn("assistant", text),))

    @property
    def scored(self) -> str:
        return " ".join(turn.text for turn in self.turns if turn.role == "assistant")

    @property
    def context(self) -> str:
        return "\n".join(turn.text for turn in self.turns if turn.role != "assistant")

    @property
    def shown(self) -> str:
        """What stands for it in a result."""
        return self.context if self.is_prompt else self.scored

    @property
    def characters(self) -> int:
        return sum(len(turn.content) + len(turn.fields) for turn in self.turns)

    @property
    def is_prompt(self) -> bool:
        """Whether it still waits for its answer."""
        return all(turn.role != "assistant" for turn in self.turns)

    @property
    def has_answer(self) -> bool:
        """Whether a model can be asked to reproduce what the assistant says."""
        return self.is_chat and bool(self.context) and not (self.is_sampled or self.is_cut)

    def up_to(self, count: int) -> "Passage":
        """The conversation as it was after this many turns."""
        return Passage(self.turns[:count], self.is_chat, self.separator, self.variables)


def passage_of(row: Row) -> tuple[Passage, list[str]]:
    """The row's passage, and the columns that are no part of it. Those of a conversation go to its chat template."""
    fields = {name: cell for name, cell in row.fields.items() if not is_blank(cell)}
    if chat := _chat(fields):
        turns, separator = chat
        if (system := _pop(fields, _SYSTEMS)) is not None and turns[0].role != "system":
            turns.insert(0, Turn("system", _as_text(system)))
        variables = {name: unpacked(cell) for name, cell in fields.items()}
        if isinstance(variables.get("chat_template_kwargs"), dict):
            variables |= variables.pop("chat_template_kwargs")
        return Passage(tuple(turns), True, separator, _as_json(variables) if variables else ""), []
    texts = [name for name, cell in fields.items() if isinstance(cell, str)]
    if not row.file.is_typed:  # In CSV a number is a string too.
        texts = [name for name in texts if any(map(str.isalpha, fields[name]))] or texts
    known = [name for name in (*_TEXTS, "chosen") if name in row.fields]
    if known and not any(name in fields for name in known):
        return Passage.of(""), []
    if named := [name for name in known if name in fields and isinstance(fields[name], str)] or _lone(texts):
        return Passage.of(fields.pop(named[0])), list(fields)
    if not fields:
        return Passage.of(""), []
    raise BadRow(
        "needs `text`, `messages`, `conversations`, `prompt` or `instruction`, or only one column of text; "
        f"it has {wording.listing(row.fields, 8)}"
    )


def _lone(texts: list[str]) -> list[str]:
    others = [name for name in texts if name.rpartition("_")[2] not in ("id", "uuid", "url")]
    return others if len(others) == 1 else []


def _chat(fields: dict[str, Any]) -> tuple[list[Turn], str] | None:
    """Take the turns out of the fields, with what stands between them where there is no template."""
    for name in _CHATS:
        if messages := _messages(fields.get(name)):
            del fields[name]
            if name != "messages" and (chosen := _pop(fields, ("chosen",))) is not None:
                messages = [*messages, *(_messages(chosen) or [{"role": "assistant", "content": chosen}])]
            return list(map(_turn, messages)), _BETWEEN_TURNS
    if _messages(fields.get("chosen")) and (chosen := _turns(fields["chosen"], "assistant"))[0].role != "assistant":
        del fields["chosen"]  # It holds the prompt too.
        _pop(fields, ("prompt",))
        return chosen, _BETWEEN_TURNS
    has_answer = any(name in fields for name in _ANSWERS)
    name = next((name for name in _PROMPTS if name in fields), "")
    if not name or (not has_answer and isinstance(fields.get("text"), str)):
        return None
    prompt = fields.pop(name)
    if isinstance(prompt, str) and (beside := _pop(fields, _BESIDE_PROMPT)) is not None:
        prompt = f"{prompt}\n\n{_as_text(beside)}"
    turns = [*_history(fields), *_turns(prompt, "user"), *_turns(_pop(fields, _ANSWERS), "assistant")]
    return turns, "" if name == "prompt" and not _messages(prompt) else _BETWEEN_TURNS


def _history(fields: dict[str, Any]) -> Iterator[Turn]:
    """Earlier exchanges, which Alpaca's shape lists as pairs."""
    pairs = unpacked(fields.get("history"))
    if isinstance(pairs, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        fields.pop("history")
        for asked, answered in pairs:
            yield from (Turn("user", _as_text(asked)), Turn("assistant", _as_text(answered)))


def _turns(cell: Any, role: str) -> list[Turn]:
    """A prompt or an answer is text or, as TRL also takes them, a list of messages."""
    if cell is None:
        return []
    return list(map(_turn, _messages(cell))) or [Turn(role, _as_text(cell))]


def _messages(cell: Any) -> list[Any]:
    content = unpacked(cell)
    listed = [content] if isinstance(content, dict) else content
    first = lowered(listed[0]) if isinstance(listed, list) and listed else None
    return listed if isinstance(first, dict) and ("role" in first or first.keys() >= {"from", "value"}) else []


def _turn(message: Any) -> Turn:
    if not isinstance(message, dict):
        raise BadRow("has a message that is not an object")
    fields = {name: value for name, value in lowered(message).items() if value is not None and value != []}
    role, content = _pop(fields, ("role", "from")), _pop(fields, ("content", "value"))
    if not isinstance(role, str):
        raise BadRow("has a message without a `role`")
    if (role := role.strip().lower()) in _CALLING_ROLES:
        fields["tool_calls"] = content
        role, content = "assistant", ""
    if (calls := _pop(fields, ("tool_calls", "function_call"))) is not None:
        calls = unpacked(calls)
        fields["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        if media := [part["type"] for part in content if part.get("text") is None]:
            fields["content_parts"] = media  # No template reads this, so it is named as unused.
        content = "".join(str(part.get("text") or "") for part in content)
    return Turn(_ROLES.get(role, role), _as_text(content), _as_json(fields) if fields else "")


def _call(call: Any) -> dict[str, Any]:
    """As transformers' templates take it. OpenAI's API has the arguments as a string of JSON."""
    call = lowered(call)
    function = lowered(call.get("function", call)) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("has a tool call without a `name`")
    arguments = unpacked(function.get("arguments", function.get("parameters")) or {})
    named = {"id": call["id"]} if call.get("id") else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def without_field(passage: Passage, name: str) -> Passage:
    """The passage with a field of its row, or of its messages, left out."""

    def dropped(fields: str) -> str:
        kept = {key: value for key, value in json.loads(fields or "{}").items() if key != name}
        return _as_json(kept) if kept else ""

    turns = tuple(replace(turn, fields=dropped(turn.fields)) for turn in passage.turns)
    return replace(passage, turns=turns, variables=dropped(passage.variables))


def fields_of(passage: Passage) -> list[str]:
    """The names of the fields that only a chat template can use."""
    parts = (passage.variables, *(turn.fields for turn in passage.turns))
    return list(dict.fromkeys(name for part in parts if part for name in json.loads(part) if name != "tool_calls"))


def _pop(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    return next((fields.pop(name) for name in names if name in fields), None)


def _as_text(cell: Any) -> str:
    return cell if isinstance(cell, str) else "" if cell is None else _as_json(cell)


def _as_json(content: Any) -> str:
    return json.dumps(content, ensure_ascii=False, default=str)
