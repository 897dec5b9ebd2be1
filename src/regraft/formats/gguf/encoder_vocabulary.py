"""What is particular to the WordPiece and Unigram tokenizers of BERT's kin. Keys are those under `tokenizer.ggml`."""

import base64
from collections.abc import Iterator, Sequence

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

from regraft.formats.gguf.file import Metadata
from regraft.formats.jsonfiles import Json

WORDPIECE, UNIGRAM = "bert", "t5"
_STARTS, _CONTINUES = "▁", "##"
_RUN_OF_SPACES = {"Regex": " {2,}"}


def kind_of(tokenizer: Json) -> str | None:
    """GGUF's name for the tokenizer's model, if it is one of these two. Early files do not state its type."""
    model = tokenizer["model"]
    return UNIGRAM if isinstance(model["vocab"], list) else WORDPIECE if "max_input_chars_per_word" in model else None


def inexpressible(tokenizer: Json, framing: tuple[list[str], list[str]]) -> Iterator[str]:
    """Each way in which llama.cpp would cut a text up otherwise. `framing` is what goes before and after one."""
    model, steps = tokenizer["model"], _steps(tokenizer)
    if kind_of(tokenizer) == WORDPIECE:
        normalizer = steps.get("BertNormalizer", {})
        is_usual = normalizer.get("clean_text") and normalizer.get("handle_chinese_chars")
        if not is_usual or steps.keys() != {"BertNormalizer", "BertPreTokenizer"}:
            yield "it prepares text otherwise than BERT's, the only WordPiece that llama.cpp has"
        if model["continuing_subword_prefix"] != _CONTINUES:
            yield f"it does not continue words with {_CONTINUES}"
        if not all(framing):
            yield "llama.cpp's WordPiece puts a token before and after every text, and it does not"
        return
    if others := steps.keys() - {"Precompiled", "Replace", "Strip", "WhitespaceSplit", "Metaspace"}:
        yield f"llama.cpp's Unigram has no {min(others)} step"
    if "Metaspace" not in steps or steps.get("Replace", {}).get("pattern", _RUN_OF_SPACES) != _RUN_OF_SPACES:
        yield "it prepares text otherwise than SentencePiece does"
    if model.get("byte_fallback") or model.get("unk_id") is None:
        yield "llama.cpp's Unigram turns whatever it does not know into the unknown token"


def fields_of(tokenizer: Json, texts: list[str], types: NDArray[np.int32]) -> Metadata:
    """`texts` and `types` have an entry for each row of the embedding, and are changed into llama.cpp's."""
    return (_wordpiece if kind_of(tokenizer) == WORDPIECE else _unigram)(tokenizer, texts, types)


def tokens_as_written(stated: Metadata) -> list[str]:
    """A file's tokens as `tokenizer.json` has them."""
    if stated.get("model") != WORDPIECE:
        return list(stated["tokens"])
    return [
        token if kind != TokenType.NORMAL else token[1:] if token.startswith(_STARTS) else _CONTINUES + token
        for token, kind in zip(stated["tokens"], stated["token_type"], strict=True)
    ]


def steps_of(stated: Metadata, tokens: Sequence[str], unknown: str | None) -> Json | None:
    """The parts of `tokenizer.json` that cut a text up, and that put it together again."""
    if stated.get("model") == WORDPIECE and unknown:
        lowercase = bool(stated.get("normalizer.lowercase", True))
        normalizer = {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True}
        normalizer |= {"lowercase": lowercase, "strip_accents": bool(stated.get("normalizer.strip_accents", lowercase))}
        model: Json = {"type": "WordPiece", "unk_token": unknown, "continuing_subword_prefix": _CONTINUES}
        model |= {"max_input_chars_per_word": 100, "vocab": {token: index for index, token in enumerate(tokens)}}
        return {
            "model": model,
            "normalizer": normalizer,
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "decoder": {"type": "WordPiece", "prefix": _CONTINUES, "cleanup": True},
        }
    if stated.get("model") != UNIGRAM or not unknown or "scores" not in stated:
        return None
    merges_spaces, table = stated.get("remove_extra_whitespaces"), stated.get("precompiled_charsmap")
    scheme = "always" if merges_spaces or stated.get("add_space_prefix") else "never"
    metaspace = {"type": "Metaspace", "replacement": _STARTS, "prepend_scheme": scheme}
    splitters = [{"type": "WhitespaceSplit"}, metaspace] if merges_spaces else [metaspace]
    encoded = base64.b64encode(table.tobytes()).decode() if isinstance(table, np.ndarray) else None
    pieces = list(zip(tokens, stated["scores"].tolist(), strict=False))
    return {
        "model": {"type": "Unigram", "unk_id": tokens.index(unknown), "vocab": pieces},
        "normalizer": encoded and {"type": "Precompiled", "precompiled_charsmap": encoded},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "decoder": metaspace,
    }


def _steps(tokenizer: Json) -> dict[str, Json]:
    """Its normalizers and pre-tokenizers, by their types."""
    steps: dict[str, Json] = {}
    for key, several in (("normalizer", "normalizers"), ("pre_tokenizer", "pretokenizers")):
        if stated := tokenizer.get(key):
            steps |= {step["type"]: step for step in stated.get(several, [stated])}
    return steps


def _wordpiece(tokenizer: Json, tokens: list[str], types: NDArray[np.int32]) -> Metadata:
    """llama.cpp marks the pieces that start a word, where WordPiece marks those that continue one."""
    model, normalizer = tokenizer["model"], _steps(tokenizer)["BertNormalizer"]
    lowercase, strips = normalizer["lowercase"], normalizer.get("strip_accents")
    for added in tokenizer.get("added_tokens") or () if lowercase else ():
        # llama.cpp would find an added word only in lower case. As a piece, it finds it in any.
        is_word = added["content"].isalnum() and added.get("normalized") and not added.get("special")
        if is_word and added["id"] < len(tokens):
            tokens[added["id"]], types[added["id"]] = added["content"].lower(), TokenType.NORMAL
    taken = {token for token, kind in zip(tokens, types, strict=True) if kind != TokenType.NORMAL}
    for index in np.flatnonzero(types == TokenType.NORMAL):
        token = tokens[index]
        piece = token.removeprefix(_CONTINUES) if token.startswith(_CONTINUES) else _STARTS + token
        # llama.cpp could not tell such a piece from another, and loads no file that lists a token twice.
        if piece in taken or not piece or token.startswith(_CONTINUES + _STARTS):
            piece, types[index] = f"[PAD{index}]", TokenType.UNUSED
        taken.add(piece)
        tokens[index] = piece
    return {
        "model": WORDPIECE,
        "unknown_token_id": model["vocab"][model["unk_token"]],
        "normalizer.lowercase": lowercase,
        "normalizer.strip_accents": lowercase if strips is None else strips,
    }


def _unigram(tokenizer: Json, texts: Sequence[str], types: NDArray[np.int32]) -> Metadata:
    model, steps = tokenizer["model"], _steps(tokenizer)
    listed = np.array([score for _, score in model["vocab"][: len(texts)]], np.float32)
    # llama.cpp would match the names of the spare rows too, unless they cost far more than their letters.
    scores = np.concatenate([listed, np.full(len(texts) - len(listed), 100 * listed.min(), np.float32)])
    types[model["unk_id"]] = TokenType.UNKNOWN
    metaspace = steps["Metaspace"]
    fields: Metadata = {"model": UNIGRAM, "scores": scores, "unknown_token_id": model["unk_id"]}
    fields["add_space_prefix"] = metaspace.get("add_prefix_space", metaspace.get("prepend_scheme") != "never")
    fields["remove_extra_whitespaces"] = "WhitespaceSplit" in steps or "Replace" in steps
    if table := steps.get("Precompiled", {}).get("precompiled_charsmap"):
        fields["precompiled_charsmap"] = np.frombuffer(base64.b64decode(table), np.uint8)
    return fields
