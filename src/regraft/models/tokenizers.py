"""What a tokenizer is once loaded. Saving one again rewrites its files, so their bytes say little."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import transformers
from tokenizers import decoders, pre_tokenizers

from regraft.checkpoint import sidefiles
from regraft.checkpoint.sidefiles import SideFiles
from regraft.formats.byte_level import UNPRINTABLE
from regraft.formats.jsonfiles import Json
from regraft.quiet import quietly

_FILES = (sidefiles.CONFIG, *sidefiles.TOKENIZER, *sidefiles.CHAT_TEMPLATE, *sidefiles.CODE)
_SETTINGS = ("padding_side", "truncation_side", "model_max_length", "clean_up_tokenization_spaces")
_ALPHABET = set(pre_tokenizers.ByteLevel.alphabet())


def load_tokenizer(files: SideFiles, *, trust_remote_code: bool) -> Any | None:
    """The tokenizer as a user would load it, or None if there is none that loads."""
    if not sidefiles.select(files, sidefiles.VOCABULARY):
        return None
    with quietly(), sidefiles.as_folder(sidefiles.select(files, _FILES)) as folder:
        try:
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except Exception:  # The causes range from a missing library to a damaged file.
            return None


def saved_files(tokenizer: Any) -> SideFiles:
    with tempfile.TemporaryDirectory(prefix="regraft-") as folder:
        tokenizer.save_pretrained(folder)
        return {name: Path(folder, name).read_bytes() for name in sidefiles.list_folder(Path(folder))}


def decodes_plainly(tokenizer: Any) -> bool:
    """Whether `decode` adds nothing to what its Rust backend does, which takes whole batches."""
    stock = transformers.PreTrainedTokenizerFast
    is_stock = all(getattr(type(tokenizer), name, None) is getattr(stock, name) for name in ("decode", "_decode"))
    return is_stock and not tokenizer.clean_up_tokenization_spaces


def token_pieces(tokenizer: Any, ids: Sequence[int]) -> Iterator[tuple[str, slice]]:
    """The text in pieces, each with its tokens. Those that make up one character are joined.

    A token has no text of its own, so its piece is what it adds to the text of those before it.
    """
    starts = [tokenizer.decode(ids[:count]) for count in range(1, len(ids) + 1)]
    done = first = 0
    for count, start in enumerate(starts, 1):
        if count == len(ids) or (len(start) > done and starts[-1].startswith(start)):
            yield start[done:], slice(first, count)
            done, first = len(start), count


def token_bytes(tokenizer: Any, tokens: list[str | None]) -> dict[int, bytes] | None:
    """The bytes of each token that is not special, if decoding does nothing but join them."""
    if not (decodes_plainly(tokenizer) and isinstance(tokenizer.backend_tokenizer.decoder, decoders.ByteLevel)):
        return None
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    special = {index for index, token in added.items() if token.special}
    return {
        index: token.translate(UNPRINTABLE).encode("latin-1") if _ALPHABET.issuperset(token) else token.encode()
        for index, token in enumerate(tokens)
        if token is not None and index not in special
    }


def describe(tokenizer: Any) -> Json:
    """Everything that decides how it turns text into ids, apart from the chat template."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return {
        "vocabulary": tokenizer.get_vocab(),
        "rules": rules_of(backend) if backend else {},
        **tokenizer.special_tokens_map,
        **{setting: getattr(tokenizer, setting, None) for setting in _SETTINGS},
    }


def rules_of(backend: Any) -> Json:
    """The contents of a Rust tokenizer's tokenizer.json, without its tokens."""
    rules: Json = json.loads(backend.to_str())
    # The last call's padding and truncation are saved too, though no later call inherits them.
    for key in ("padding", "truncation", "added_tokens"):
        rules.pop(key, None)
    if isinstance(vocab := rules["model"].pop("vocab", None), list):  # Unigram chooses its pieces by their scores.
        rules["model"]["scores"] = [score for _, score in vocab]
    return rules
