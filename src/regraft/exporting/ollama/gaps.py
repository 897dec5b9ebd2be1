"""A chat format as the text that stands between each two items of a conversation.

It is read off short conversations, and accepted only if it gives the template's own prompt for longer ones.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from itertools import product
from typing import NamedTuple

from regraft.exporting.ollama.own_template import (
    ANSWER,
    ARGUMENTS,
    CALL,
    END,
    PREFILL,
    RESULT,
    START,
    SYSTEM,
    THOUGHT,
    TOOLS,
    USER,
    Item,
    Mode,
    OwnTemplate,
)
from regraft.formats.chat_templates import as_json

LISTING = "zqlistingqz"
DATES = {
    "zqtodayqz": ("%Y-%m-%d", 0),
    "zqyesterdayqz": ("%Y-%m-%d", 1),
    "zqshortqz": ("%d %b %Y", 0),
    "zqlongqz": ("%d %B %Y", 0),
    "zqamericanqz": ("%B %d, %Y", 0),
}
"""What stands in a gap for a date, with its spelling and how many days ago it is."""
THINK_TAGS = "<think>", "</think>"
_FIRST_DAY, _OTHER_DAY = date(2031, 3, 17), date(2032, 11, 4)
_KINDS = {"u": USER, "t": THOUGHT, "a": ANSWER, "c": CALL, "r": RESULT, "p": PREFILL}


class _Samples(NamedTuple):
    """Conversations, each as the first letters of its items' kinds."""

    read: str
    checked: str


_CHATS = _Samples("u uauau auau au uu uuau", "uau uauauauau")
_WITH_CALLS = _Samples("ucr uacr ucrcracr uacrau ucrcracrau uccrr uccrrau ucrr ucrrau", "uaucrauacrcr uaccrrccrrau")
_PREFILLED = "up"
"""It is not checked, since some templates lose the system message there."""
_THINKING = _Samples("", "utau")
_THINKING_CALLS = _Samples("utcrtacr", "utcrtautcrtcr")


class Place(NamedTuple):
    after: str
    before: str
    is_late: bool
    """Whether it leads to the user's last message or to what follows that."""
    mode: Mode


class Calls(NamedTuple):
    """How a format writes tools, where it writes them as JSON."""

    indent: int | None
    separator: str | None
    """Between two tools. None if they are one list."""
    middle: str
    """Between a call's name and its arguments."""
    closing: str
    quotes_results: bool
    keeps_remarks: bool
    """What the assistant says before a call."""

    @property
    def listing(self) -> str:
        if self.separator is None:
            return as_json(TOOLS, indent=self.indent)
        return self.separator.join(as_json(tool, indent=self.indent) for tool in TOOLS)


@dataclass(frozen=True)
class Gaps:
    texts: Mapping[Place, str]
    calls: Calls | None
    thinks: bool
    keeps_thoughts: bool
    """Those that come after the user's last message."""
    trimmed: frozenset[str] = frozenset()
    """The kinds whose white space is cut off at both ends, and `SYSTEM` if that of the system message is."""

    def prompt(self, items: Sequence[Item], mode: Mode, today: date) -> str:
        """What the Go template gives."""
        prompt = "".join(self.texts[place] + text for place, text in self.places(items, mode))
        for stand_in, text in _variables(self.calls, today).items():
            prompt = prompt.replace(stand_in, text)
        return prompt

    def places(self, items: Sequence[Item], mode: Mode) -> Iterator[tuple[Place, str]]:
        """Each gap, and the text of the item that follows it."""
        last_user, after = max(at for at, item in enumerate(items) if item.kind == USER), START
        for at, (kind, text) in enumerate([*items, *[Item(END, "")] * (items[-1].kind != PREFILL)]):
            if kind == THOUGHT and not (self.keeps_thoughts and at > last_user):
                continue
            if self.calls and not self.calls.keeps_remarks and kind == ANSWER and items[at + 1].kind == CALL:
                continue
            if self.calls and kind == CALL:
                text += self.calls.middle + as_json(ARGUMENTS) + self.calls.closing
            elif self.calls and self.calls.quotes_results and kind == RESULT:
                text = as_json(text)
            yield Place(after, kind, at >= last_user, mode), text
            after = kind


def gaps_of(template: OwnTemplate) -> Gaps | None:
    """The format with as much of its tools and its thinking as comes out the same. None if not even a chat does."""
    if template.render(_items("u"), Mode(), _FIRST_DAY) is None:
        return None
    # Ollama turns thinking on unless it is told not to, so it is offered only where the template does that too.
    spelling, by_default = _calls_in(template), can_think(template) and not _differs(template, Mode(thinks=True))
    for calls, thinks in product(dict.fromkeys([spelling, None]), dict.fromkeys([by_default, False])):
        looping = template.render(_items("utcr"), Mode(thinks=True), _FIRST_DAY) if calls and thinks else None
        start = Gaps({}, calls, thinks, keeps_thoughts=_items("ut")[1].text in (looping or ""))
        with suppress(LookupError, ValueError):  # An item is missing from a prompt, or a gap from those that were read.
            if gaps := _read(template, start):
                return replace(gaps, trimmed=_trimmed(template))
    return None


def takes_tools(template: OwnTemplate) -> bool:
    return _differs(template, Mode(has_tools=True))


def can_think(template: OwnTemplate) -> bool:
    return THINK_TAGS[1] in template.source


def _differs(template: OwnTemplate, mode: Mode) -> bool:
    return template.render(_items("u"), mode, _FIRST_DAY) not in (
        None,
        template.render(_items("u"), Mode(), _FIRST_DAY),
    )


def _read(template: OwnTemplate, start: Gaps) -> Gaps | None:
    chosen = [_CHATS, *[_WITH_CALLS] * bool(start.calls), *[_THINKING] * start.thinks]
    chosen += [_THINKING_CALLS] * (start.thinks and bool(start.calls))
    read, checked = (" ".join(lines).split() for lines in zip(*chosen, strict=True))
    flags = (False, True), (False, True) if start.calls else (False,), (True, False) if start.thinks else (None,)
    modes, texts = [Mode(*values) for values in product(*flags)], dict[Place, str]()
    for items, mode in product(map(_items, [*read, _PREFILLED]), modes):
        if (rest := template.render(items, mode, _FIRST_DAY)) is None:
            continue
        for stand_in, text in _variables(start.calls, _FIRST_DAY).items():
            rest = rest.replace(text, stand_in)
        for place, text in start.places(items, mode):
            gap, rest = rest.split(text, 1) if text else (rest, "")
            texts.setdefault(place, gap)
    gaps = replace(start, texts=texts)
    for items, mode in product(map(_items, read + checked), modes):
        if (own := template.render(items, mode, _OTHER_DAY)) is not None and own != gaps.prompt(
            items, mode, _OTHER_DAY
        ):
            return None
    known = {SYSTEM, LISTING, *DATES}
    return gaps if all(set(re.findall(r"zq[a-z]+\d*(?:qz)?", gap)) <= known for gap in texts.values()) else None


def _calls_in(template: OwnTemplate) -> Calls | None:
    _, remark, name, result = items = _items("uacr")
    prompt = template.render(items, Mode(has_tools=True), _FIRST_DAY) or ""
    call = re.search(f"{name.text}(.{{1,40}}?){re.escape(as_json(ARGUMENTS))}(}}?)", prompt, re.DOTALL)
    for indent in (None, 2, 4):
        first, second = (re.escape(as_json(tool, indent=indent)) for tool in TOOLS)
        apart = re.search(f"{first}(.{{0,40}}?){second}", prompt, re.DOTALL)
        if call and (apart or as_json(TOOLS, indent=indent) in prompt):
            separator = apart[1] if apart else None
            return Calls(indent, separator, call[1], call[2], as_json(result.text) in prompt, remark.text in prompt)
    return None


def _trimmed(template: OwnTemplate) -> frozenset[str]:
    trimmed = set()
    for letters, at, space in (("uau", 2, " "), ("uau", 1, " "), ("ucr", 2, " "), ("utcr", 1, "\n")):
        items = _items(letters)
        padded = [*items[:at], items[at]._replace(text=items[at].text + space), *items[at + 1 :]]
        if template.render(padded, Mode(), _FIRST_DAY) == template.render(items, Mode(), _FIRST_DAY):
            trimmed.add(items[at].kind)
    bare, spaced = (template.render(_items("u"), Mode(True), _FIRST_DAY, text) for text in (SYSTEM, f"{SYSTEM} "))
    return frozenset(trimmed | ({SYSTEM} if bare == spaced else set()))


def _variables(calls: Calls | None, today: date) -> dict[str, str]:
    dates = {stand_in: (today - timedelta(ago)).strftime(spelling) for stand_in, (spelling, ago) in DATES.items()}
    return dates | ({LISTING: calls.listing} if calls else {})


def _items(letters: str) -> list[Item]:
    return [Item(_KINDS[letter], f"zqitem{at}qz") for at, letter in enumerate(letters)]
