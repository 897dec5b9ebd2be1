"""A GGUF's chat template, run as transformers runs it, on sample conversations. It imports no transformers."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import NamedTuple

from regraft.formats.chat_templates import compiled
from regraft.formats.gguf.file import Metadata
from regraft.formats.gguf.vocabulary import PREFIX, ROLES, TEMPLATE
from regraft.formats.jsonfiles import Json

START, USER, THOUGHT, ANSWER, CALL, RESULT, PREFILL, END = (
    *("start", "user", "thought", "answer"),
    *("call", "result", "prefill", "end"),
)
"""The kinds of item in a conversation. A prefill is a last answer, which the model is to continue."""
SYSTEM = "zqsystemqz"
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": f"zqtool{number}",
            "description": "Is 1 < 2?",
            "parameters": {"type": "object", "properties": {"x": {"type": "string"}}, "required": ["x"]},
        },
    }
    for number in range(2)
]
ARGUMENTS = {"x": "é", "y": [1, 2]}


class Item(NamedTuple):
    kind: str
    text: str
    """For a call, the tool's name."""


class Mode(NamedTuple):
    has_system: bool = False
    has_tools: bool = False
    thinks: bool | None = None
    """None leaves it to the template."""


@dataclass(frozen=True)
class OwnTemplate:
    fields: Metadata

    @property
    def source(self) -> str:
        return str(self.fields.get(TEMPLATE, ""))

    def render(self, items: Sequence[Item], mode: Mode, today: date, system: str = SYSTEM) -> str | None:
        """The prompt, less a start token that the tokenizer adds by itself. None if the template refuses."""
        messages = _messages(items)
        if not mode.has_system:
            return self._run(messages, items, mode, today)
        if (prompt := self._run([{"role": "system", "content": system}, *messages], items, mode, today)) is not None:
            return prompt
        # Ollama would drop the system message in silence, so the user says it.
        first = messages[0] | {"content": f"{system}\n\n{messages[0]['content']}"}
        return self._run([first, *messages[1:]], items, mode, today) if items[0].kind == USER else None

    def _run(self, messages: list[Json], items: Sequence[Item], mode: Mode, today: date) -> str | None:
        ids = {f"{role}_token": self.fields.get(f"{PREFIX}{key}_token_id") for role, key in ROLES.items()}
        tokens = {name: self.fields[f"{PREFIX}tokens"][index] for name, index in ids.items() if index is not None}
        source = self.fields.get(f"{TEMPLATE}.tool_use", self.source) if mode.has_tools else self.source
        try:
            prompt = compiled(source).render(
                messages=messages,
                tools=TOOLS if mode.has_tools else None,
                documents=None,
                add_generation_prompt=items[-1].kind != PREFILL,
                strftime_now=today.strftime,
                **tokens,
                **({} if mode.thinks is None else dict.fromkeys(("enable_thinking", "thinking"), mode.thinks)),
            )
        except Exception:  # The template is the model's code.
            return None
        if items[-1].kind == PREFILL:
            prompt = "".join(prompt.rpartition(items[-1].text)[:2])
        return prompt.removeprefix(tokens.get("bos_token", "") if self.fields.get(f"{PREFIX}add_bos_token") else "")


def _messages(items: Sequence[Item]) -> list[Json]:
    messages: list[Json] = []
    for kind, text in items:
        if kind in (USER, RESULT):
            messages.append({"role": "user" if kind == USER else "tool", "content": text})
            continue
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        if kind == CALL:
            call = {"type": "function", "function": {"name": text, "arguments": ARGUMENTS}}
            messages[-1].setdefault("tool_calls", []).append(call)
        else:
            messages[-1]["reasoning_content" if kind == THOUGHT else "content"] = text
    return messages
