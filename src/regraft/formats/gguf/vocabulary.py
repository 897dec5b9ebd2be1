"""A `tokenizer.json` as GGUF's keys, and back."""

import json
import random
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray
from tokenizers import Tokenizer

from regraft.errors import RegraftError
from regraft.formats.gguf import encoder_vocabulary
from regraft.formats.gguf.file import Metadata
from regraft.formats.jsonfiles import Json

PREFIX = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
"""transformers' name for each special token, and GGUF's."""
STOPS = ("eos", "eot", "eom")
"""llama.cpp stops at the tokens of these roles."""
KNOWN_STOPS = (
    *("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<eos>", "<turn|>", "<|tool_response>", "</s>"),
    *("<EOT>", "_<EOT>", "[EOT]", "[EOS]", "<end_of_utterance>", "<\uff5cend▁of▁sentence\uff5c>"),
)
"""It stops at these too, whatever their roles."""

GEMMA4 = "gemma4"
"""The architecture, and its kind of tokenizer: SentencePiece's spaces and bytes, with a list of merges."""

_SPACE = "▁"
# llama.cpp's parser of Gemma 4's replies must see these, and it is not shown control tokens.
_GEMMA4_MARKERS = {f"<|{name}>" for name in ("channel", "tool_call", "tool_response", '"|')}
_GEMMA4_MARKERS |= {f"<{name}|>" for name in ("channel", "tool_call", "tool_response")}
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
# llama.cpp's converter hides these from the output even where the tokenizer does not call them special.
_LOOKS_SPECIAL = re.compile(r"<\|.*\|>|<\uff5c.*\uff5c>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
_KINDS = {"model": str, "pre": str, "tokens": list, "merges": list, "token_type": np.ndarray, "scores": np.ndarray}
_ADDED_SCORE, _UNUSED_SCORE, _NEVER_MERGED = -1000.0, -10000.0, -1e9

_SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_SUFFIXES}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, suffix: str) -> str:
    words = rf"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


class Splitting(NamedTuple):
    """A rule for cutting text into words, of those that llama.cpp has built in."""

    patterns: tuple[str, ...]
    takes_whole_words: bool = False
    """Whether a word that is a token skips the merges."""
    aliases: tuple[str, ...] = ()
    adds_bos: bool = False
    """Where a file does not say."""


_SPLITTINGS = {
    "gpt-2": Splitting((_GPT2,), aliases=("phi-2", "mpt", "olmo", "jais", "exaone4", "granite-docling")),
    "smollm": Splitting((r"\p{N}", _GPT2), aliases=("starcoder", "refact", "command-r", "exaone", "minerva-7b")),
    "llama-bpe": Splitting(
        (_words(r"\p{N}{1,3}"),), True, ("llama3", "llama-v3", "falcon3", "falcon-h1", "lfm2"), True
    ),
    "glm4": Splitting((_words(r"\p{N}{1,3}"),), True, ("glm5",)),
    "dbrx": Splitting((_words(r"\p{N}{1,3}"),), aliases=("smaug-bpe", "chatglm-bpe")),
    "qwen2": Splitting((_words(r"\p{N}"),), aliases=("deepseek-r1-qwen", "stablelm2", "megrez")),
    "qwen35": Splitting((_words(r"\p{N}", r"\p{L}\p{M}"),)),
    "tekken": Splitting((_cased_words(r"\p{N}", ""),), True, ("pixtral",), True),
    "gpt-4o": Splitting((_cased_words(r"\p{N}{1,3}", f"{_SUFFIXES}?"),), aliases=("llama4",)),
    "deepseek-v3": Splitting(
        (
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u30ff]+",
            rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+"
            rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
        )
    ),
}


def tokens_of(tokenizer: Json) -> dict[int, str]:
    vocabulary = tokenizer["model"]["vocab"]
    if isinstance(vocabulary, list):
        tokens = {index: piece for index, (piece, _) in enumerate(vocabulary)}
    else:
        tokens = {index: token for token, index in vocabulary.items()}
    return tokens | {token["id"]: token["content"] for token in tokenizer.get("added_tokens") or ()}


def fields_of(
    tokenizer: Json, rows: int, scores: Mapping[str, float], label: str, architecture: str | None
) -> Metadata:
    """The tokens and the rules. `scores` are those of a SentencePiece file beside it, if there is one."""
    tokens = tokens_of(tokenizer)
    added = {token["id"]: token for token in tokenizer.get("added_tokens") or ()}
    if any(index >= rows and index not in added for index in tokens):
        raise RegraftError(f"{label} has {len(tokens):,} tokens but {rows:,} embedding rows. Run `regraft audit`.")
    texts = [tokens.get(index, f"[PAD{index}]") for index in range(rows)]
    types = np.array([TokenType.NORMAL if index in tokens else TokenType.UNUSED for index in range(rows)], np.int32)
    is_bpe = encoder_vocabulary.kind_of(tokenizer) is None
    fields = _bpe_fields(tokenizer, texts, types, scores, label, architecture) if is_bpe else {"model": None}
    for index in (index for index in added if index < rows):
        is_marker = fields["model"] == GEMMA4 and texts[index] in _GEMMA4_MARKERS
        if not is_marker and (added[index].get("special") or _LOOKS_SPECIAL.fullmatch(texts[index])):
            types[index] = TokenType.CONTROL
        else:
            types[index] = TokenType.USER_DEFINED
            texts[index] = texts[index].replace(_SPACE, " ") if fields["model"] == "llama" else texts[index]
    if not is_bpe:
        if cause := next(encoder_vocabulary.inexpressible(tokenizer, framing_tokens(tokenizer)), None):
            raise _refusal(label, cause)
        fields = encoder_vocabulary.fields_of(tokenizer, texts, types)
    if repeated := [text for text, count in Counter(texts).items() if count > 1]:
        raise _refusal(label, f"it has {repeated[0]!r} twice, and llama.cpp loads no such vocabulary")
    fields |= {"tokens": texts, "token_type": types}
    return {PREFIX + key: value for key, value in fields.items()}


def _bpe_fields(
    tokenizer: Json,
    texts: list[str],
    types: NDArray[np.int32],
    scores: Mapping[str, float],
    label: str,
    architecture: str | None,
) -> Metadata:
    """It marks the bytes in `types`."""
    model = tokenizer["model"]
    if model.get("type", "BPE") != "BPE" or model.get("end_of_word_suffix") or model.get("continuing_subword_prefix"):
        raise _refusal(label, "it is not byte-level BPE, SentencePiece or WordPiece")
    pairs = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    splitter = _without_vocabulary(tokenizer.get("normalizer"), tokenizer.get("pre_tokenizer"))
    fields: Metadata
    if model.get("byte_fallback") and architecture == GEMMA4 and not _adds_space(splitter, label):
        fields = {"model": GEMMA4, "merges": [" ".join(pair) for pair in pairs], "add_space_prefix": False}
    elif model.get("byte_fallback"):
        fields = {"model": "llama", "pre": "default", "add_space_prefix": _adds_space(splitter, label)}
        fields["scores"] = _scores(texts, pairs, scores, tokens_of(tokenizer).keys() - model["vocab"].values())
        fields["scores"][types == TokenType.UNUSED] = _UNUSED_SCORE
        if scheme := _prepend_scheme(tokenizer):
            fields["metaspace.prepend_scheme"] = scheme
    else:
        fields = {"model": "gpt2", "pre": _splitting_of(splitter, bool(model.get("ignore_merges")), label)}
        fields |= {"merges": [" ".join(pair) for pair in pairs], "add_space_prefix": False}
    if model.get("byte_fallback"):
        types[[index for index, text in enumerate(texts) if BYTE_TOKEN.fullmatch(text)]] = TokenType.BYTE
    if splitter.normalizer and "é" in splitter.normalizer.normalize_str("e\u0301"):
        fields["normalizer.nfc"] = True
    return fields


def framing_tokens(tokenizer: Json) -> tuple[list[str], list[str]]:
    """The tokens that it puts before and after a text."""
    processor = tokenizer.get("post_processor") or {}
    for step in processor.get("processors", [processor]):
        if step.get("type") == "TemplateProcessing":
            pieces = [piece.get("SpecialToken", {}).get("id") for piece in step["single"]]
            return pieces[: pieces.index(None)], pieces[pieces.index(None) + 1 :]
        if "cls" in step:
            return step["cls"][:1], step["sep"][:1]
    return [], []


def pair_framing(tokenizer: Json) -> tuple[int, bool]:
    """How many tokens it puts between two texts, and whether it gives the second text a token type of its own."""
    processor = tokenizer.get("post_processor") or {}
    for step in processor.get("processors", [processor]):
        if step.get("type") == "TemplateProcessing":
            places = [place for place, piece in enumerate(step["pair"]) if "Sequence" in piece]
            return places[-1] - places[0] - 1, bool(step["pair"][places[-1]]["Sequence"]["type_id"])
        if "cls" in step:
            return (1, True) if step["type"] == "BertProcessing" else (2, False)
    return 0, False


def fault_in(fields: Metadata, rows: int) -> str | None:
    """Why llama.cpp would not load these tokens for an embedding of this many rows. Later code trusts them."""
    stated = _stated_in(fields)
    for key, value in stated.items():
        kind = (
            int | np.integer
            if key.endswith("_token_id")
            else bool
            if key.startswith("add_")
            else _KINDS.get(key, object)
        )
        if not isinstance(value, kind):
            return f"its {key} is of the wrong type"
    for key in ("tokens", "token_type", "scores"):
        if key in stated and len(stated[key]) != rows:
            return f"its {key} has {len(stated[key]):,} entries, and the embedding has {rows:,} rows"
    if "token_type" in stated and (stated["token_type"] == TokenType.UNUSED).all():
        return "all its tokens are marked as unused"
    tokens = set(stated.get("tokens", ()))
    if _NOT_UTF8.search("".join(tokens)):
        return "some tokens are not UTF-8"
    for merge in stated.get("merges", ()) if stated.get("model") in ("gpt2", GEMMA4) else ():
        left, _, right = merge.partition(" ")
        if not tokens.issuperset((left, right, left + right)):
            return f"it merges {merge!r}, and has no such tokens"
    return None


def stops_by_text(fields: Metadata) -> list[int]:
    """The tokens at which llama.cpp stops though no key names them."""
    types = fields.get(f"{PREFIX}token_type")
    found = {token: index for index, token in enumerate(fields.get(f"{PREFIX}tokens", ())) if token in KNOWN_STOPS}
    if found.keys() & {"<|return|>", "<|flush|>"} and found.keys() & {"<|call|>", "<|calls|>"}:
        found.pop("<|end|>", None)  # In gpt-oss's format it ends only one message of a reply.
    if "</s>" in found and (types is None or types[found["</s>"]] != TokenType.CONTROL):
        del found["</s>"]  # In Gemma's and Qwen's vocabularies it is HTML.
    return list(found.values())


def tokenizer_of(fields: Metadata) -> tuple[Json, Json] | None:
    """`tokenizer.json` and `tokenizer_config.json`; None for a tokenizer of a kind that is not known here."""
    stated = _stated_in(fields)
    tokens, types = stated.get("tokens", []), stated.get("token_type", ())
    if not len(tokens) or len(types) != len(tokens):
        return None
    tokens = encoder_vocabulary.tokens_as_written(stated)
    used = [index for index in range(len(tokens)) if types[index] != TokenType.UNUSED]
    vocabulary = {token: index for index, token in enumerate(tokens[: used[-1] + 1])}
    rule = next((rule for name, rule in _SPLITTINGS.items() if stated.get("pre") in (name, *rule.aliases)), None)
    if stated.get("model") == encoder_vocabulary.WORDPIECE:  # llama.cpp frames every text, whatever the keys say.
        ends = {"bos_token_id": stated.get("bos_token_id", 101), "eos_token_id": stated.get("seperator_token_id", 102)}
        stated |= ends | {"add_bos_token": True, "add_eos_token": True}
    special = {
        f"{role}_token": tokens[index]
        for role, name in ROLES.items()
        if (index := stated.get(f"{name}_token_id", -1)) in range(len(tokens))
        # Many configs pad with token 0, such as "!". Named here, it would be split off wherever it occurs in a text.
        and (role != "pad" or types[index] != TokenType.NORMAL)
    }
    is_sentencepiece = stated.get("model") == "llama" and len(stated.get("scores", ())) == len(tokens)
    if is_sentencepiece:
        merges = _merges_by_score(vocabulary, stated)
        tokenizer = _sentencepiece(vocabulary, merges, stated.get("add_space_prefix", True), special.get("unk_token"))
    elif stated.get("model") == GEMMA4 and "merges" in stated:
        tokenizer = _sentencepiece(vocabulary, stated["merges"], False, special.get("unk_token"))
    elif stated.get("model") == "gpt2" and rule and "merges" in stated:
        model = {"vocab": vocabulary, "merges": stated["merges"], "ignore_merges": rule.takes_whole_words}
        tokenizer = {"model": {"type": "BPE"} | model, "pre_tokenizer": _pre_tokenizer(rule), "decoder": _BYTE_LEVEL}
        tokenizer["normalizer"] = {"type": "NFC"} if stated.get("normalizer.nfc") else None
    elif steps := encoder_vocabulary.steps_of(stated, tokens[: used[-1] + 1], special.get("unk_token")):
        tokenizer = steps
    else:
        return None
    # llama.cpp takes its stops as special whatever their types, and knows by a model's name that it is a Phi-3.
    stops, is_phi3 = set(stops_by_text(fields)), re.search("phi-?3", str(fields.get("general.name")).lower())
    tokenizer["added_tokens"] = [
        {"id": index, "content": tokens[index], "special": bool(types[index] != TokenType.USER_DEFINED)}
        | dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        | {"rstrip": bool(is_phi3) and tokens[index] not in ("<unk>", "<s>", "<|endoftext|>")}
        for index in used
        if types[index] in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN) or index in stops
    ]
    adds_bos = stated.get("add_bos_token", is_sentencepiece or bool(rule and rule.adds_bos))
    before, after = special.get("bos_token") if adds_bos else None, special.get("eos_token")
    tokenizer["post_processor"] = _framing(before, after if stated.get("add_eos_token") else None, vocabulary, stated)
    return {"version": "1.0"} | tokenizer, {"tokenizer_class": "PreTrainedTokenizerFast", **special}


_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}


def _refusal(label: str, cause: str) -> RegraftError:
    return RegraftError(
        f"llama.cpp cannot be given the tokenizer of {label}: {cause}. If there is a GGUF of a model with the same "
        "tokens, name it with --like."
    )


def _pre_tokenizer(rule: Splitting) -> Json:
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    steps = [split | {"pattern": {"Regex": pattern}} for pattern in rule.patterns]
    return {"type": "Sequence", "pretokenizers": [*steps, _BYTE_LEVEL]}


def _stated_in(fields: Metadata) -> Metadata:
    """The tokenizer's fields, without their prefix."""
    return {key.removeprefix(PREFIX): value for key, value in fields.items() if key.startswith(PREFIX)}


def _without_vocabulary(normalizer: Json | None, pre_tokenizer: Json | None) -> Tokenizer:
    model = {"type": "BPE", "vocab": {}, "merges": []}
    return Tokenizer.from_str(json.dumps({"model": model, "normalizer": normalizer, "pre_tokenizer": pre_tokenizer}))


def _split(splitter: Tokenizer, text: str) -> list[str]:
    text = splitter.normalizer.normalize_str(text) if splitter.normalizer else text
    return [word for word, _ in splitter.pre_tokenizer.pre_tokenize_str(text)] if splitter.pre_tokenizer else [text]


@cache
def _probe() -> str:
    """Every kind of character that a rule may tell apart, next to every other. It is in NFC, as nearly all text is."""
    kinds = [*"aZé7٣² \t\n\r/.!_$(“中あカ한я😀", "  ", "x\u0301", "कि", "'s", "'LL", "12345", "ab", "CD", "\u00a0", "ﬁ"]
    return "a" + "".join(random.Random(0).choices(kinds, k=6000))


def _splitting_of(splitter: Tokenizer, takes_whole_words: bool, label: str) -> str:
    """The rule is told by what it does, so neither its spelling nor a changed vocabulary matters."""
    words = _split(splitter, _probe())
    for name, rule in sorted(_SPLITTINGS.items(), key=lambda item: item[1].takes_whole_words != takes_whole_words):
        if _split(_without_vocabulary(None, _pre_tokenizer(rule)), _probe()) == words:
            return name
    raise _refusal(label, "it splits text by none of the rules that regraft knows llama.cpp to have")


def _adds_space(splitter: Tokenizer, label: str) -> bool:
    text, expected = "".join(_split(splitter, _probe())), _probe().replace(" ", _SPACE)
    if text not in (expected, _SPACE + expected):
        raise _refusal(label, "it normalises text in a way that llama.cpp does not")
    return text != expected


def _prepend_scheme(tokenizer: Json) -> str | None:
    """Whether a Metaspace step puts a space before the first piece of a text, before every piece, or before none."""
    splitter = tokenizer.get("pre_tokenizer") or {}
    steps = splitter.get("pretokenizers", [splitter])
    return next((step.get("prepend_scheme") for step in steps if step.get("type") == "Metaspace"), None)


def _scores(texts: Sequence[str], pairs: Sequence[Sequence[str]], stated: Mapping[str, float], added: set[int]) -> Any:
    """llama.cpp merges the pair whose token scores highest, so a merge's rank can stand for a score."""
    ranks: dict[str, float] = {}
    for rank, pair in enumerate(pairs):
        ranks.setdefault("".join(pair), -rank)
    if stated and stated.keys() >= ranks.keys():
        return np.array([stated.get(text, _ADDED_SCORE) for text in texts], np.float32)
    scores = np.array([ranks.get(text, _NEVER_MERGED) for text in texts], np.float32)
    scores[[index for index in added if index < len(texts)]] = _ADDED_SCORE
    return scores


def _merges_by_score(vocabulary: Mapping[str, int], stated: Metadata) -> list[tuple[str, str]]:
    ranked = np.argsort(-stated["scores"], kind="stable")
    normal = (stated["tokens"][index] for index in ranked if stated["token_type"][index] == TokenType.NORMAL)
    halves = ((token[:cut], token[cut:]) for token in normal for cut in range(1, len(token)))
    return [pair for pair in halves if pair[0] in vocabulary and pair[1] in vocabulary]


def _sentencepiece(vocabulary: Mapping[str, int], merges: Sequence[Any], adds_space: bool, unknown: str | None) -> Json:
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": True, "unk_token": unknown}
    escaping = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoding: list[Json] = [{"type": "Replace", "pattern": {"String": _SPACE}, "content": " "}]
    decoding += [{"type": "ByteFallback"}, {"type": "Fuse"}]
    if adds_space:
        escaping.insert(0, {"type": "Prepend", "prepend": _SPACE})
        decoding.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {
        "model": model,
        "normalizer": {"type": "Sequence", "normalizers": escaping},
        "decoder": {"type": "Sequence", "decoders": decoding},
    }


def _framing(before: str | None, after: str | None, vocabulary: Mapping[str, int], stated: Metadata) -> Json:
    def framed(first: str | None, sequence: str) -> list[Json]:
        pieces = [("SpecialToken", first), ("Sequence", sequence), ("SpecialToken", after)]
        return [{kind: {"id": name, "type_id": 0}} for kind, name in pieces if name]

    second = before if not after else after if stated.get("add_sep_token") else None
    listed = {token: {"id": token, "ids": [vocabulary[token]], "tokens": [token]} for token in (before, after) if token}
    return {
        "type": "TemplateProcessing",
        "single": framed(before, "A"),
        "pair": framed(before, "A") + framed(second, "B"),
        "special_tokens": listed,
    }
