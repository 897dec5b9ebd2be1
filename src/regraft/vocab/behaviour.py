"""What a tokenizer does with text, in a form that outlives it: a large one takes hundreds of megabytes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from regraft.models.configs import quietly
from regraft.vocab.vocabulary import ROLES, Vocabulary, tokens_of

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


@dataclass(frozen=True, eq=False)
class Behaviour:
    tokens: list[str | None]
    roles: dict[str, str]
    encodings: dict[str, list[int] | None]
    """None where it raised an error."""
    stale: list[str]
    """The ids that its post-processor adds under the names of other tokens."""

    @classmethod
    def of(cls, tokenizer: Any, donor: Vocabulary) -> "Behaviour":
        tokens = tokens_of(tokenizer)
        special = [str(donor.tokens[index]) for index in sorted(donor.special) if index < len(donor)]
        texts = _TEXTS | {"special tokens": " ".join(f"a{token}b {token}" for token in special)}
        encodings = {name: _attempt(tokenizer.encode, text) for name, text in texts.items()}
        encodings["a pair of texts"] = _attempt(tokenizer.encode, "one", "two")
        if tokenizer.chat_template:
            for name, chat in (("the chat template", _CHAT), ("a chat with a system turn", [_SYSTEM, *_CHAT])):
                encodings[name] = _attempt(
                    tokenizer.apply_chat_template, chat, add_generation_prompt=True, return_dict=False
                )
        roles = {role: str(token) for role in ROLES if (token := getattr(tokenizer, f"{role}_token", None))}
        return cls(tokens, roles, encodings, list(_stale(tokenizer, tokens)))

    def misplaced(self, donor: "Behaviour") -> list[int]:
        """The donor's ids that have another token here, or none."""
        own = self.tokens + [None] * len(donor.tokens)
        return [index for index, token in enumerate(donor.tokens) if token is not None and own[index] != token]

    def differences(self, donor: "Behaviour") -> Iterator[str]:
        for role, token in donor.roles.items():
            if self.roles.get(role) != token:
                yield f"its {role} token is {self.roles.get(role)!r}, and the donor's {token!r}"
        for name, wanted in donor.encodings.items():
            found = self.encodings.get(name)
            if wanted is None or found == wanted:
                continue
            if found is None:
                yield f"it cannot encode {name}"
                continue
            pairs = enumerate(zip([*found, None], [*wanted, None], strict=False))
            first = next(place for place, (own, other) in pairs if own != other)
            shown = slice(first, first + _CONTEXT)
            yield f"{name}, from position {first}: ids {found[shown]} for the donor's {wanted[shown]}"

    def is_like(self, donor: "Behaviour") -> bool:
        return self.tokens == donor.tokens and not any(self.differences(donor))


def _attempt(encode: Any, *texts: Any, **options: Any) -> list[int] | None:
    try:
        with quietly():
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
