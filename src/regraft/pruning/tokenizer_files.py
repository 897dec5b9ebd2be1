"""A tokenizer's files with only some of its tokens, renumbered in their order."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from regraft.checkpoint import sidefiles
from regraft.checkpoint.sidefiles import SideFiles
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json, dump_json
from regraft.models.vocabulary import BACKEND_FILE, Vocabulary

_OTHER_FORMS = (*sidefiles.VOCABULARY, "tokenizer.model.v*")
_PIECE, _SELF_TEST = 1, 4  # Fields of SentencePiece's ModelProto.


def backend_of(vocabulary: Vocabulary) -> Json:
    """Its tokenizer.json as it is, since other runtimes go by that, or else as transformers would write it."""
    if not (backend := getattr(vocabulary.tokenizer, "backend_tokenizer", None)):
        raise RegraftError(
            f"The tokenizer of {vocabulary.model.label} is a {type(vocabulary.tokenizer).__name__}, whose rules are in "
            f"its own code and not in a {BACKEND_FILE}, so no token can be taken out."
        )
    content: Json = vocabulary.inside.json(BACKEND_FILE) or json.loads(backend.to_str())
    return content


def halves_of(rules: Json) -> Iterator[tuple[str, str, str]]:
    """Each merge of a BPE in its order: the two halves, and the token that they make."""
    skipped = len(rules.get("continuing_subword_prefix") or "")
    for merge in rules.get("merges", ()):
        left, right = merge.split(" ") if isinstance(merge, str) else merge
        yield left, right, left + right[skipped:]


def with_tokens(vocabulary: Vocabulary, backend: Json, numbers: Mapping[int, int]) -> SideFiles:
    """All the model's side files. `numbers` has the new id of each old one that stays."""
    model, old = vocabulary.model, vocabulary.tokenizer.get_vocab()
    ids = {token: numbers[index] for token, index in sorted(old.items(), key=lambda pair: pair[1]) if index in numbers}
    rules = _rules_with(backend["model"], ids, numbers)
    content = backend | {
        "model": rules,
        "added_tokens": [token | {"id": ids[token["content"]]} for token in backend.get("added_tokens") or ()],
        "post_processor": _processor_with(backend.get("post_processor"), numbers),
    }
    if padding := backend.get("padding"):
        content["padding"] = padding | {"pad_id": numbers.get(padding["pad_id"], 0)}
    files: dict[str, Path | bytes] = {BACKEND_FILE: json.dumps(content, ensure_ascii=False).encode()}

    settings = model.json(sidefiles.TOKENIZER_CONFIG)
    if added := settings.get("added_tokens_decoder"):
        added = {str(ids[token["content"]]): token for token in added.values()}
        files[sidefiles.TOKENIZER_CONFIG] = dump_json(settings | {"added_tokens_decoder": added})
    for name in model.files.keys() & {"vocab.json", "added_tokens.json"}:
        files[name] = dump_json({token: ids[token] for token in model.json(name) if token in ids})
    if "merges.txt" in model.files:
        files["merges.txt"] = _lines(["#version: 0.2", *(f"{left} {right}" for left, right, _ in halves_of(rules))])
    if "vocab.txt" in model.files:
        files["vocab.txt"] = _lines([token for token in ids if token in rules["vocab"]])
    for name, stored in sidefiles.select(model.files, ("*.model",)).items():
        if _is_sentencepiece(proto := sidefiles.read_bytes(stored)):
            files[name] = _without_pieces(proto, old.keys() - ids.keys())
    # A form that is not rewritten, such as tiktoken's, would give the old ids.
    return {name: stored for name, stored in model.files.items() if not sidefiles.matches(name, _OTHER_FORMS)} | files


def _rules_with(rules: Json, ids: Mapping[str, int], numbers: Mapping[int, int]) -> Json:
    if isinstance(rules["vocab"], list):
        pieces = [piece for index, piece in enumerate(rules["vocab"]) if index in numbers]
        return rules | {"vocab": pieces, "unk_id": numbers.get(rules.get("unk_id", -1))}
    changed: Json = {"vocab": {token: ids[token] for token in rules["vocab"] if token in ids}}
    if "merges" in rules:
        merges = zip(rules["merges"], halves_of(rules), strict=True)
        changed["merges"] = [merge for merge, (*_, whole) in merges if whole in ids]
    return rules | changed


def _processor_with(step: Any, numbers: Mapping[int, int]) -> Any:
    """A template lists its tokens' `ids`, and BERT's and RoBERTa's processors have a pair for `cls` and for `sep`."""

    def changed(key: str, value: Any) -> Any:
        if key == "ids":
            return [numbers[index] for index in value]
        is_pair = key in ("cls", "sep") and isinstance(value, list)
        return [value[0], numbers[value[1]]] if is_pair else _processor_with(value, numbers)

    if isinstance(step, list):
        return [_processor_with(part, numbers) for part in step]
    return {key: changed(key, value) for key, value in step.items()} if isinstance(step, dict) else step


def _lines(lines: list[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _is_sentencepiece(proto: bytes) -> bool:
    try:
        return bool(len(SentencePieceProcessor(model_proto=proto)))
    except RuntimeError:  # Llama 3 keeps a tiktoken file under such a name.
        return False


def _without_pieces(proto: bytes, dropped: set[str]) -> bytes:
    """The file is a run of protobuf records, each a key, a length and its content. Each piece is one of them."""
    processor, kept, at, piece = SentencePieceProcessor(model_proto=proto), [], 0, 0
    while at < len(proto):
        key, after_key = _varint(proto, at)
        length, start = _varint(proto, after_key)
        if key >> 3 != _SELF_TEST and not (key >> 3 == _PIECE and processor.id_to_piece(piece) in dropped):
            kept.append(proto[at : start + length])
        at, piece = start + length, piece + (key >> 3 == _PIECE)
    return b"".join(kept)


def _varint(data: bytes, first: int) -> tuple[int, int]:
    """Its value, and where the next thing starts."""
    end = next(at for at in range(first, len(data)) if data[at] < 0x80) + 1
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(data[first:end])), end
