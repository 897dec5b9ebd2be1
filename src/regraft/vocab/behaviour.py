"""All that a tokenizer does with text, in a form that outlives it: a large one takes hundreds of megabytes.

Sample texts show where two tokenizers part. Digests of their rules show the differences that no sample meets.
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blake3 import blake3
from tokenizers import Tokenizer

from regraft.checkpoint import sidefiles
from regraft.errors import RegraftError
from regraft.models.tokenizers import rules_of, saved_files
from regraft.models.vocabulary import BACKEND_FILE, ROLES, Vocabulary

_TEXTS = {
    "English": "The quick brown fox doesn't jump; I'LL see (McCoy's) well-known \"e-mail\" at 9 a.m.!",
    "a leading space": " hello world",
    "digits": "1234567890 3.14159 1,000,000 2031-02-28 x86_64 0x1F ½ ٣٤٥ ②",
    "whitespace": "a  b   c\t\td\n\n\ne \r\n f\u00a0g\u3000h    \n",
    "code": 'def f(x):\n    return {"k": x[0] ** 2}  # ok\n\tif (a != b) { c->d(); }',
    "accents": "Ça coûte très cher, señor. Größe, İstanbul, Việt Nam, e\u0301, ﬁn, Ｗｉｄｅ",  # noqa: RUF001
    "Cyrillic and Greek": "Съешь ещё этих мягких булок. Καλημέρα κόσμε.",
    "Chinese, Japanese and Korean": "今天天气很好。東京タワーへ行きました。안녕하세요",
    "Arabic and Hebrew": "مرحبا بالعالم שלום עולם",
    "Hindi and Thai": "नमस्ते दुनिया สวัสดีชาวโลก",
    "emoji": "🙂 👩\u200d👩\u200d👧 🇳🇿 ❤\ufe0f ok👍🏽",
    "control characters": "a\x00b\x1bc\u200bd\ufffd",
    "no text": "",
}
_CHAT = [
    {"role": "user", "content": "What is 12 + 30?"},
    {"role": "assistant", "content": "It is 42."},
    {"role": "user", "content": " Thanks!\n"},
]
_SYSTEM = {"role": "system", "content": "Be brief."}
_CONTEXT = 4
_TOKEN_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")


@dataclass(frozen=True, eq=False)
class Behaviour:
    tokens: list[str | None]
    roles: dict[str, str]
    encodings: dict[str, list[int] | None]
    """The ids for each sample, or None where it raised an error."""
    rules: dict[str, object]
    """Each part of the loaded tokenizer, or its digest."""
    added: dict[int, tuple[bool, ...]]
    """How each added token is matched."""
    file: Path | bytes | None
    """Its tokenizer.json. Other runtimes go by that, even where transformers rebuilds the rules."""
    stale: list[str]
    """The ids that its post-processor adds under the names of other tokens."""

    @classmethod
    def of(cls, vocabulary: Vocabulary, donor: Vocabulary) -> "Behaviour":
        tokenizer, tokens = vocabulary.tokenizer, vocabulary.tokens
        special = [str(donor.tokens[index]) for index in sorted(donor.special) if index < donor.size]
        texts = _TEXTS | {"special tokens": " ".join(f"a{token}b {token}" for token in special)}
        encodings = {name: _attempt(tokenizer.encode, text) for name, text in texts.items()}
        encodings["a pair of texts"] = _attempt(tokenizer.encode, "one", "two")
        if tokenizer.chat_template:
            for name, chat in (("the chat template", _CHAT), ("a chat with a system turn", [_SYSTEM, *_CHAT])):
                encodings[name] = _attempt(
                    tokenizer.apply_chat_template, chat, add_generation_prompt=True, return_dict=False
                )
        roles = {role: str(token) for role in ROLES if (token := getattr(tokenizer, f"{role}_token", None))}
        added = {
            index: tuple(getattr(token, flag) for flag in _TOKEN_FLAGS)
            for index, token in tokenizer.added_tokens_decoder.items()
        }
        file, stale = vocabulary.files.get(BACKEND_FILE), list(_stale(tokenizer, tokens))
        return cls(tokens, roles, encodings, _loaded_rules(tokenizer), added, file, stale)

    def misplaced(self, donor: "Behaviour") -> list[int]:
        """The donor's ids that have another token here, or none."""
        tokens = self.tokens + [None] * len(donor.tokens)
        return [index for index, token in enumerate(donor.tokens) if token is not None and tokens[index] != token]

    def differences(self, donor: "Behaviour") -> Iterator[str]:
        for role, token in donor.roles.items():
            if self.roles.get(role) != token:
                yield f"its {role} token is {self.roles.get(role)!r}, and the donor's {token!r}"
        for name, wanted in donor.encodings.items():
            ids = self.encodings.get(name)
            if wanted is None or ids == wanted:
                continue
            if ids is None:
                yield f"it cannot encode {name}"
                continue
            pairs = enumerate(zip([*ids, None], [*wanted, None], strict=False))
            first = next(place for place, (ours, theirs) in pairs if ours != theirs)
            shown = slice(first, first + _CONTEXT)
            yield f"{name}, from position {first}: ids {ids[shown]} for the donor's {wanted[shown]}"
        if unlike := [index for index, flags in donor.added.items() if self.added.get(index) != flags]:
            yield f"{donor.tokens[unlike[0]]!r} is not an added token of the same kind as the donor's"
        parts = [part for part, rule in donor.rules.items() if self.rules.get(part, rule) != rule]
        yield from (f"its {part} is not the donor's" for part in parts)
        yield from (
            f"the {part} in its {BACKEND_FILE} is not the donor's"
            for part in self._unlike_on_disk(donor)
            if part not in parts
        )

    def is_like(self, donor: "Behaviour") -> bool:
        return self.tokens == donor.tokens and not any(self.differences(donor))

    def _unlike_on_disk(self, donor: "Behaviour") -> list[str]:
        """A tool may copy the donor's file or save the donor's tokenizer as loaded, and either is right."""
        if self.file is None or (content := sidefiles.read_bytes(self.file)) == _bytes(donor.file):
            return []
        allowed = [donor.rules, _stored_rules(_bytes(donor.file))]
        return [
            part
            for part, rule in _stored_rules(content).items()
            if part in donor.rules and all(rule != rules.get(part) for rules in allowed)
        ]


def behaviour_of(vocabulary: Vocabulary, donor: Vocabulary) -> Behaviour | None:
    """The behaviour of a tokenizer that may not load, in which case there is none."""
    try:
        return Behaviour.of(vocabulary, donor)
    except RegraftError:
        return None


def _loaded_rules(tokenizer: Any) -> dict[str, object]:
    rules: dict[str, object] = {"clean_up_tokenization_spaces": bool(tokenizer.clean_up_tokenization_spaces)}
    if tokenizer.chat_template:
        rules["chat template"] = tokenizer.chat_template
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        return rules | _backend_rules(backend)
    # A tokenizer in Python has its rules in the files that it saves, such as a SentencePiece model or its merges.
    files = sidefiles.select(saved_files(tokenizer), ("*.model", "*.spm", "*.tiktoken", "*.codes", "merges.txt"))
    return rules | {name: blake3(sidefiles.read_bytes(content)).digest() for name, content in files.items()}


def _stored_rules(content: bytes) -> dict[str, object]:
    try:
        return _backend_rules(Tokenizer.from_buffer(content))
    except Exception:  # It raises nothing more exact. Whether the tokenizer loads is checked elsewhere.
        return {}


def _backend_rules(backend: Any) -> dict[str, object]:
    rules = rules_of(backend)
    model = rules["model"]
    return {
        "list of merges": blake3(json.dumps(model.pop("merges", [])).encode()).digest(),
        "list of scores": blake3(json.dumps(model.pop("scores", [])).encode()).digest(),
        "model": _set_fields(model),
        "normalizer": _steps(rules["normalizer"]),
        "pre-tokenizer": _steps(rules["pre_tokenizer"]),
        # As a decoder, ByteLevel ignores its settings.
        "decoder": ["ByteLevel" if step["type"] == "ByteLevel" else step for step in _steps(rules["decoder"])],
        # The samples show which ids a post-processor adds, whichever way it is written. Only the segments are left.
        "numbering of a pair's segments": _attempt(lambda: backend.encode("one", "two").type_ids),
    }


def _steps(step: Any) -> list[dict[str, Any]]:
    """A part of a tokenizer as a flat list, which is the same however its sequences are nested."""
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [_set_fields(step)]
    (members,) = (value for key, value in step.items() if key != "type")
    return [inner for member in members for inner in _steps(member)]


def _set_fields(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that bear on ids and text. Savers differ over null, false and an empty string."""
    return {key: value for key, value in settings.items() if value and key != "trim_offsets"}


def _bytes(file: Path | bytes | None) -> bytes:
    return b"" if file is None else sidefiles.read_bytes(file)


def _attempt(encode: Any, *texts: Any, **options: Any) -> list[int] | None:
    try:
        return list(encode(*texts, **options))
    except Exception:  # A template can raise whatever it likes, and some tokenizers refuse unknown characters.
        return None


def _stale(tokenizer: Any, tokens: list[str | None]) -> Iterator[str]:
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        added = backend.encode("")
        for index, name in zip(added.ids, added.tokens, strict=True):
            if (actual := tokens[index] if index < len(tokens) else None) != name:
                there = repr(actual) if actual else "no token"
                yield f"its post-processor adds {name!r} as id {index}, which is {there}"
