"""Small tokenizers of each family, and tiny models that carry them."""

import itertools
import json
import random
import shutil

import transformers as tf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from support import tiny

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
WORDS = ["".join(letters) for letters in itertools.product("bdkmpstv", "aeiou", "lnr")]
OLD_WORDS, NEW_WORDS = WORDS[:60], WORDS[30:]
TEMPLATE = "{% for turn in messages %}<|turn|>{{ turn.content }}{{ eos_token }}{% endfor %}"


def _bpe(first, words, mark, last=(), **options):
    """Each word, after the mark of a space, is built up a letter at a time."""
    grown = list(dict.fromkeys((mark + word)[:end] for word in words for end in range(2, len(word) + 2)))
    ids = {token: index for index, token in enumerate([*first, *grown, *last])}
    return Tokenizer(models.BPE(ids, [(token[:-1], token[-1]) for token in grown], **options))


def byte_level(words=OLD_WORDS, first=("<pad>", "<s>", "</s>"), last=(), **roles):
    backend = _bpe([*first, *sorted(pre_tokenizers.ByteLevel.alphabet())], words, "Ġ", last)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens([*first, *last])
    roles = roles or {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def donors(words=NEW_WORDS):
    """Its special tokens come last and have other names, and it opens each text with one."""
    special = ("<|begin|>", "<|end|>", "<|turn|>", "<|reserved_0|>")
    tokenizer = byte_level(words, (), special, bos_token="<|begin|>", eos_token="<|end|>", chat_template=TEMPLATE)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<|begin|> $A", special_tokens=[("<|begin|>", tokenizer.bos_token_id)]
    )
    return tokenizer


def sentencepiece(words=NEW_WORDS):
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abdeiklmnoprstuvé"]
    backend = _bpe(first, words, "▁", unk_token="<unk>", byte_fallback=True)
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def gemma4():
    """SentencePiece's bytes and spaces, with no space before a text."""
    tokenizer = sentencepiece()
    backend = tokenizer.backend_tokenizer
    backend.normalizer, backend.pre_tokenizer = normalizers.Replace(" ", "▁"), None
    tokenizer.add_tokens(["<|channel>", "<turn|>"], special_tokens=True)
    return tokenizer


def wordpiece(words=NEW_WORDS):
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep")}
    tokens = [*roles.values(), ",", "##s", "##ing", *words]
    backend = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return tf.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def model_with(tokenizer, folder, family="llama", *, padding=0, **settings):
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("pad", "bos", "eos")}
    tiny.save(tiny.build(family, **{"vocab_size": len(tokenizer) + padding} | ids | settings), folder)
    return tiny.save(tokenizer, folder)


def pair(folder):
    """A base, and a narrower donor with four rows of padding."""
    donor = model_with(donors(), folder / "donor", seed=1, hidden_size=24, padding=4)
    return model_with(byte_level(), folder / "base"), donor


def cut(model, folder, size):
    """A copy of a model with a tied embedding and a BPE, which keeps only the first tokens."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("vocab.json", "merges.txt"))
    content = tiny.read_json(folder / "tokenizer.json")
    bpe = content["model"]
    bpe["vocab"] = {token: index for token, index in bpe["vocab"].items() if index < size}
    bpe["merges"] = [pair for pair in bpe["merges"] if "".join(pair).replace(" ", "") in bpe["vocab"]]
    (folder / "tokenizer.json").write_text(json.dumps(content))
    tiny.edit_json(folder / "config.json", vocab_size=size)
    tiny.edit_tensors(folder, lambda own: own | {EMBEDDING: own[EMBEDDING][:size]})
    return folder


def ids_in(folder):
    return tf.AutoTokenizer.from_pretrained(folder).get_vocab()


def shared_and_new(base, donor):
    """By spelling, which is enough within one family: the base's ids, the donor's for the same, and its new words'."""
    old, new = ids_in(base), ids_in(donor)
    shared = sorted(old.keys() & new.keys())
    words = sorted(index for token, index in new.items() if token not in old and token.startswith("Ġ"))
    return [old[token] for token in shared], [new[token] for token in shared], words


def prose(path):
    chooser = random.Random(0)
    return tiny.write_rows(path, [" ".join(chooser.choices(WORDS, k=10)) for _ in range(12)])


def findings(result, status="fail"):
    return "\n".join(f"{check.name}: {check.sentence}" for check in result.checks if check.status == status)
