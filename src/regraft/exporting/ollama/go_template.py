"""A chat format as the Go template that Ollama runs."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from importlib import resources
from itertools import takewhile

from regraft.exporting.ollama.gaps import DATES, LISTING, THINK_TAGS, Calls, Gaps, Place
from regraft.exporting.ollama.own_template import ANSWER, CALL, END, PREFILL, RESULT, START, SYSTEM, THOUGHT, USER

_Pieces = tuple[str, ...]
_PIECE = re.compile(rf"{'|'.join([SYSTEM, LISTING, *DATES])}|<[^<>\s]+>|\[[/A-Z_]+\]|(?:(?!zq)\w)+|.", re.DOTALL)
_UNSAFE = re.compile(r'\{(?=\{|$)|"(?="")|[^\n -~]')
_CONDITIONS: dict[str, Callable[[Place], bool]] = {
    "$.System": lambda place: place.mode.has_system,
    "$.Tools": lambda place: place.mode.has_tools,
    "$.Think": lambda place: bool(place.mode.thinks),
    "$late": lambda place: place.is_late,
}
_DIRECTIVES = {
    "%Y-%m-%d": "{{ currentDate }}",
    "%Y": "{{ slice currentDate 0 4 }}",
    "%d": "{{ slice currentDate 8 10 }}",
    "%B": '{{ template "month" (slice currentDate 5 7) }}',
    "%b": '{{ template "mon" (slice currentDate 5 7) }}',
}
# Ollama would put `required` before `properties`, which is not the order that models are trained on.
_TOOL = (
    '{{ $required := json .Function.Parameters.Required }}{{ $tool := printf `{"type":%s,"function":{"name":%s,'
    '"description":%s,"parameters":{"type":%s,"properties":%s%s}}}` (json .Type) (json .Function.Name) '
    "(json .Function.Description) (json .Function.Parameters.Type) .Function.Parameters.Properties "
    '(or (and (ne $required "null") (print `,"required":` $required)) "") }}'
)


def go_template(gaps: Gaps) -> str:
    """Each item is written after the gap that leads to it, which goes by the kind of the item `$before`."""
    writer = _Writer(gaps)
    body = "".join(writer.parts())
    helpers = resources.files(__package__).joinpath("helpers.gotmpl").read_text(encoding="utf-8").split("\n\n")
    used = [helper.strip() for helper in helpers if helper.split("}}")[0].replace("{{- define", "template") in body]
    return "\n".join([body + '{{ "" }}', *used])


class _Writer:
    def __init__(self, gaps: Gaps) -> None:
        self.gaps = gaps
        self.pieces = {place: tuple(_PIECE.findall(text)) for place, text in gaps.texts.items()}
        openings = {place: pieces for place, pieces in self.pieces.items() if place.after == START}
        # Whatever comes first, the system message and the tools come before it, so those are written once.
        self.heads = {
            place: _common([pieces for other, pieces in openings.items() if other.mode == place.mode])
            for place in openings
        }
        self.pieces |= {place: pieces[len(self.heads[place]) :] for place, pieces in openings.items()}

    def parts(self) -> Iterator[str]:
        calls = self.gaps.calls
        yield from self._declarations()
        yield '{{ $before := "start" }}{{ $lastUser := 0 }}{{ $last := 0 }}{{ $late := true }}'
        yield '\n{{- range $at, $_ := .Messages }}{{ $last = $at }}{{ if eq .Role "user" }}{{ $lastUser = $at }}'
        yield "{{ end }}{{ end }}\n{{- /* The start. */}}" + self._choice(self.heads)
        yield "{{ range $at, $message := .Messages }}{{ $late = ge $at $lastUser }}"
        yield '\n{{- if eq .Role "user" }}' + self._message(USER)
        if calls:
            quoted = self._item(RESULT, '{{ template "spaced" (json .Content) }}')
            yield '\n{{- else if eq .Role "tool" }}' + (quoted if calls.quotes_results else self._message(RESULT))
            yield "\n{{- else if .ToolCalls }}" + "".join(self._calling(calls))
        yield '\n{{- else if eq .Role "assistant" }}'
        yield "\n{{- if eq $at $last }}" + self._item(PREFILL, "{{ .Content }}")
        yield "\n{{- else }}" + self._message(ANSWER) + "{{ end }}{{ end }}{{ end }}"
        yield '\n{{- if ne $before "prefill" }}' + self._gap(END) + "{{ end }}"

    def _calling(self, calls: Calls) -> Iterator[str]:
        if self.gaps.keeps_thoughts:
            thought = self._item(THOUGHT, self._text("$message.Thinking", THOUGHT))
            yield "\n{{- if and $late $message.Thinking }}" + thought + "{{ end }}"
        if calls.keeps_remarks:
            yield "\n{{- if .Content }}" + self._message(ANSWER) + "{{ end }}"
        arguments = '{{ template "spaced" (print .Function.Arguments) }}'
        call = "{{ .Function.Name }}" + _literal(calls.middle) + arguments + _literal(calls.closing)
        yield "\n{{- range .ToolCalls }}" + self._item(CALL, call) + "{{ end }}"

    def _declarations(self) -> Iterator[str]:
        """Ollama finds the tags by which it parses a reply in these forms."""
        thinking = "{{ with . }}" + "{{ .Thinking }}".join(THINK_TAGS) + "{{ end }}"
        calling = "{{ $.Tools }}" + _branches(".ToolCalls", self._call_tag or "{ ", "") if self.gaps.calls else ""
        if declared := calling + thinking * self.gaps.thinks:
            yield "{{/* Tags for parsing replies. */}}{{ if false }}{{ range .Messages }}" + declared
            yield "{{ end }}{{ end -}}\n"

    @property
    def _call_tag(self) -> str:
        """What the model writes after the prompt to begin a call, up to any JSON."""
        mode = next(place.mode for place in self.pieces if place.mode.has_tools)
        prompt, call = (self.pieces[Place(USER, kind, True, mode)] for kind in (END, CALL))
        written = "".join(call[len(_common([prompt, call])) :])
        return _literal(written.rpartition(THINK_TAGS[1])[2].partition("{")[0].strip())

    def _message(self, kind: str) -> str:
        return self._item(kind, self._text(".Content", kind))

    def _text(self, field: str, kind: str) -> str:
        return f'{{{{ template "trimmed" {field} }}}}' if kind in self.gaps.trimmed else f"{{{{ {field} }}}}"

    def _item(self, kind: str, text: str) -> str:
        return f'{self._gap(kind)}{text}{{{{ $before = "{kind}" }}}}'

    def _gap(self, kind: str) -> str:
        """Where the model's template refuses such a conversation, one of the other gaps before this kind is used."""
        cases = {place: pieces for place, pieces in self.pieces.items() if place.before == kind}
        return self._choice(cases) if cases or kind != PREFILL else self._gap(ANSWER)

    def _choice(self, cases: Mapping[Place, _Pieces]) -> str:
        """What all the cases share, around the branches on the condition that tells them apart best."""
        first = _common(list(cases.values()))
        last = _common([pieces[len(first) :][::-1] for pieces in cases.values()])[::-1]
        rests = {place: pieces[len(first) : len(pieces) - len(last)] for place, pieces in cases.items()}
        if not any(rests.values()):
            return self._written(first + last)
        sides = {name: {place for place in rests if holds(place)} for name, holds in _CONDITIONS.items()}
        sides |= {f'eq $before "{one.after}"': {place for place in rests if place.after == one.after} for one in rests}
        splits = {name: (side, rests.keys() - side) for name, side in sides.items() if 0 < len(side) < len(rests)}
        condition = min(splits, key=lambda name: sum(len({rests[place] for place in side}) for side in splits[name]))
        then, otherwise = (
            self._choice({one: rests[one] for one in rests if one in side}) for side in splits[condition]
        )
        return self._written(first) + _branches(condition, then, otherwise) + self._written(last)

    def _written(self, pieces: _Pieces) -> str:
        actions = {stand_in: _date(*date) for stand_in, date in DATES.items()}
        actions |= {
            SYSTEM: self._text("$.System", SYSTEM),
            LISTING: _listing(self.gaps.calls) if self.gaps.calls else "",
        }
        parts = re.split(f"({'|'.join(actions)})", "".join(pieces))
        return "".join(actions.get(part) or _literal(part) for part in parts)


def _branches(condition: str, then: str, otherwise: str) -> str:
    if not then:
        condition, then, otherwise = f"not ({condition})", otherwise, ""
    return "{{ if " + condition + " }}" + then + (otherwise and "{{ else }}" + otherwise) + "{{ end }}"


def _listing(calls: Calls) -> str:
    indent = json.dumps(" " * calls.indent + "\n" if calls.indent else "")
    if calls.separator is not None:
        between = f"{{{{ if $place }}}}{_literal(calls.separator)}{{{{ end }}}}"
        each = f'{{{{ template "spaced" (print {indent} $tool) }}}}'
        return "{{ range $place, $_ := $.Tools }}" + between + _TOOL + each + "{{ end }}"
    joining = '{{ $list := "" }}{{ range $.Tools }}' + _TOOL + '{{ $list = print $list "," $tool }}{{ end }}'
    return joining + f'{{{{ template "spaced" (print {indent} "[" (slice $list 1) "]") }}}}'


def _date(spelling: str, days_ago: int) -> str:
    return (
        "{{ yesterdayDate }}" if days_ago else re.sub("|".join(_DIRECTIVES), lambda one: _DIRECTIVES[one[0]], spelling)
    )


def _literal(text: str) -> str:
    """A Modelfile drops what is not printable and ends at three quotes, and a template opens an action at `{{`."""

    def escaped(match: re.Match[str]) -> str:
        return match[0] if match[0] > "~" and match[0].isprintable() else f'{{{{ "\\U{ord(match[0]):08x}" }}}}'

    return _UNSAFE.sub(escaped, text)


def _common(runs: list[_Pieces]) -> _Pieces:
    """The pieces with which they all begin."""
    return tuple(column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*runs, strict=False)))
