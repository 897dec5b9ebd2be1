"""A model's tokenizer, special tokens and chat templates as GGUF's keys."""

import json
import re
from collections.abc import Collection, Iterator, Mapping

import gguf
import numpy as np

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.dequantize import is_gguf
from regraft.checkpoint.gguf import GgufModel
from regraft.checkpoint.sentence_modules import SentenceModules
from regraft.checkpoint.token_ids import stored_ids
from regraft.errors import DamagedFileError, RegraftError
from regraft.exporting.gguf.mapping import family_of
from regraft.formats.gguf import vocabulary
from regraft.formats.gguf.file import Metadata
from regraft.formats.gguf.vocabulary import PREFIX
from regraft.formats.jsonfiles import Json
from regraft.workspace import Workspace


def tokenizer_fields(work: Workspace, checkpoint: Checkpoint, rows: int, like: Metadata) -> tuple[Metadata, list[str]]:
    """The tokenizer's keys, and the tokens at which generation stops."""
    if is_gguf(checkpoint) and not sidefiles.select(checkpoint.files, sidefiles.VOCABULARY):
        return _as_in_source(GgufModel.of(checkpoint).fields)
    label, tokenizer = checkpoint.label, _tokenizer_json(work, checkpoint)
    try:
        ids = {token: index for index, token in vocabulary.tokens_of(tokenizer).items() if index < rows}
        before, after = vocabulary.framing_tokens(tokenizer)
        fields = _vocabulary_fields(checkpoint, tokenizer, ids, rows, like)
        between, _ = vocabulary.pair_framing(tokenizer)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise DamagedFileError(f"tokenizer.json in {label} is not a whole tokenizer ({error!r}).") from None
    if beyond := [token["content"] for token in tokenizer.get("added_tokens") or () if token["id"] >= rows]:
        work.warnings.append(f"Left out {wording.listing(beyond)}: {label} has no embedding row for such a token.")
    if len(before) > 1 or len(after) > 1:
        raise RegraftError(
            f"The tokenizer of {label} adds several tokens to a text's start or end, and llama.cpp only one."
        )

    stored = [one for one in stored_ids(checkpoint) if one.id < rows]
    special = {one.role: one.id for one in reversed(stored) if one.role in vocabulary.ROLES}
    named = (
        dict(_special_tokens(checkpoint))
        | dict(zip(["bos"], before, strict=False))
        | dict(zip(["eos"], after, strict=False))
    )
    special |= {role: ids[token] for role, token in named.items() if token in ids}
    ends = [special["eos"]] if "eos" in special else []
    generation = [one.id for one in stored if one.role == "eos" and one.file == sidefiles.GENERATION_CONFIG]
    stops = list(dict.fromkeys([*ends, *(generation or [one.id for one in stored if one.role == "eos"])]))
    fields |= {f"{PREFIX}{vocabulary.ROLES[role]}_token_id": index for role, index in special.items()}
    tokens = fields[f"{PREFIX}tokens"]
    if len(stops) > len(vocabulary.STOPS):  # The few roles go to those that llama.cpp would not know by their text.
        stops[1:] = sorted(stops[1:], key=lambda index: tokens[index] in vocabulary.KNOWN_STOPS)
    fields |= {f"{PREFIX}{role}_token_id": index for role, index in zip(vocabulary.STOPS, stops, strict=False)}
    fields |= {f"{PREFIX}add_bos_token": bool(before), f"{PREFIX}add_eos_token": bool(after)}
    if after and after[0] in ids:  # Between a query and a document llama.cpp puts the end token, and then this.
        fields |= {f"{PREFIX}seperator_token_id": ids[after[0]], f"{PREFIX}add_sep_token": between > 1}
    fields |= _case_fields(work, checkpoint, fields)
    # Left to itself, llama.cpp drops the spaces before punctuation for some splitting rules.
    if isinstance(cleans := checkpoint.json(sidefiles.TOKENIZER_CONFIG).get("clean_up_tokenization_spaces"), bool):
        fields[f"{PREFIX}clean_spaces"] = cleans
    if "unk" in special and fields[f"{PREFIX}model"] == "llama" and not _lists_added(checkpoint, special["unk"]):
        fields[f"{PREFIX}token_type"][special["unk"]] = gguf.TokenType.UNKNOWN

    texts = [tokens[index] for index in stops]
    if further := [text for text in texts[len(vocabulary.STOPS) :] if text not in vocabulary.KNOWN_STOPS]:
        work.warnings.append(f"A GGUF states three stop tokens, so only the Modelfile has {wording.listing(further)}.")
    if not stops:
        work.warnings.append(f"{label} names no token at which to stop, so llama.cpp will guess one.")
    templates = {re.sub(r"\W", "_", name): template for name, template in checkpoint.chat_templates.items()}
    if "default" in templates:
        fields[vocabulary.TEMPLATE] = templates.pop("default")
    if templates:
        fields |= {f"{vocabulary.TEMPLATE}.{name}": template for name, template in templates.items()}
        fields["tokenizer.chat_templates"] = list(templates)
    return fields, texts


def _case_fields(work: Workspace, checkpoint: Checkpoint, fields: Metadata) -> Metadata:
    """sentence-transformers may put texts into lower case before a tokenizer that does not."""
    lowercase, lowers = f"{PREFIX}normalizer.lowercase", SentenceModules.of(checkpoint).lowers_case
    if lowers and lowercase not in fields:
        raise RegraftError(f"{checkpoint.label} has do_lower_case, which llama.cpp follows only for WordPiece.")
    if not ((lowers or fields.get(lowercase, True)) and fields.get(f"{PREFIX}normalizer.strip_accents", True)):
        work.warnings.append(
            f"The tokenizer of {checkpoint.label} keeps capitals or accents. Use a llama.cpp that is newer than b9222, "
            "which removes them whatever the file says."
        )
    return {lowercase: True} if lowers else {}


def _as_in_source(source: Metadata) -> tuple[Metadata, list[str]]:
    """A GGUF's tokenizer that regraft does not rebuild needs no rebuilding to go into another GGUF."""
    tokens = source.get(f"{PREFIX}tokens", ())
    stated = (source.get(f"{PREFIX}{role}_token_id") for role in vocabulary.STOPS)
    ids = dict.fromkeys([*stated, *vocabulary.stops_by_text(source)])
    fields = {key: value for key, value in source.items() if key.startswith("tokenizer.")}
    return fields, [tokens[index] for index in ids if index is not None and 0 <= index < len(tokens)]


def _vocabulary_fields(
    checkpoint: Checkpoint, tokenizer: Json, ids: Mapping[str, int], rows: int, like: Metadata
) -> Metadata:
    scores, family = _sentencepiece_scores(checkpoint), family_of(checkpoint)
    try:
        return vocabulary.fields_of(tokenizer, rows, scores, checkpoint.label, family.architecture if family else None)
    except RegraftError:
        tokens = like.get(f"{PREFIX}tokens", ())
        # The converter writes the spaces of an added token plainly.
        is_same = len(tokens) == rows and all(
            tokens[index] in (token, token.replace("▁", " ")) for token, index in ids.items()
        )
        if not is_same:
            raise
    return {
        key: value.copy() if isinstance(value, np.ndarray) else value
        for key, value in like.items()
        if key.startswith(PREFIX) and not key.endswith("_token_id")
    }


def _tokenizer_json(work: Workspace, checkpoint: Checkpoint) -> Json:
    """The file as it is, or the tokenizer as `AutoTokenizer` builds it where the file is absent or overruled."""
    stored = checkpoint.json("tokenizer.json")
    has_file = "tokenizer.json" in checkpoint.files
    # The classes for SentencePiece put `add_prefix_space` before what the file says.
    is_sentencepiece = isinstance(stored.get("model"), dict) and stored["model"].get("byte_fallback")
    if (
        has_file
        and not (is_sentencepiece and _states_prefix_space(checkpoint))
        and not _states_other_case(checkpoint, stored)
    ):
        return stored
    has_files = sidefiles.select(checkpoint.files, sidefiles.VOCABULARY)
    backend = getattr(work.classes.tokenizer(checkpoint.files), "backend_tokenizer", None) if has_files else None
    if backend is None and has_file:
        return stored
    if backend is None:
        raise RegraftError(
            f"{checkpoint.label} has no tokenizer that loads, and a GGUF needs one. Put tokenizer.json in its folder."
        )
    content: Json = json.loads(backend.to_str())
    return content


def _states_prefix_space(checkpoint: Checkpoint) -> bool:
    return isinstance(checkpoint.json(sidefiles.TOKENIZER_CONFIG).get("add_prefix_space"), bool)


def _states_other_case(checkpoint: Checkpoint, tokenizer: Json) -> bool:
    """BERT's class puts its config's settings before those of the file's normalizer."""
    config, normalizer = checkpoint.json(sidefiles.TOKENIZER_CONFIG), tokenizer.get("normalizer")
    names = {
        "do_lower_case": "lowercase",
        "strip_accents": "strip_accents",
        "tokenize_chinese_chars": "handle_chinese_chars",
    }
    stated = {own: config[key] for key, own in names.items() if key in config}
    return isinstance(normalizer, dict) and any(normalizer.get(key, value) != value for key, value in stated.items())


def _sentencepiece_scores(checkpoint: Checkpoint) -> dict[str, float]:
    if "tokenizer.model" not in checkpoint.files:
        return {}
    from sentencepiece import SentencePieceProcessor

    try:
        pieces = SentencePieceProcessor(model_proto=sidefiles.read_bytes(checkpoint.files["tokenizer.model"]))
    except RuntimeError:  # Llama 3 keeps a tiktoken file under this name.
        return {}
    return {pieces.id_to_piece(index): pieces.get_score(index) for index in range(len(pieces))}


def _special_tokens(checkpoint: Checkpoint) -> Iterator[tuple[str, str]]:
    for file in ("special_tokens_map.json", sidefiles.TOKENIZER_CONFIG):
        stated = checkpoint.json(file)
        for role in vocabulary.ROLES:
            match stated.get(f"{role}_token"):
                case str(token) | {"content": str(token)}:
                    yield role, token


def _lists_added(checkpoint: Checkpoint, index: int) -> bool:
    """The converter makes the unknown token a control token only where the tokenizer's config lists it as added."""
    listed: Collection[str] = checkpoint.json(sidefiles.TOKENIZER_CONFIG).get("added_tokens_decoder") or ()
    return str(index) in listed
