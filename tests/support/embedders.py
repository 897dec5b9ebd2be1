"""Tiny embedders and rerankers, and the files in which sentence-transformers describes them."""

import io
import json
from functools import cache

import sentencepiece
import torch
import transformers as tf
from safetensors.torch import save_file
from sentencepiece import sentencepiece_model_pb2
from tokenizers import processors

from support import ggufs, tiny, vocabs

DENSE = "2_Dense/model.safetensors"
POOLING = {"word_embedding_dimension": 32, "pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}


def embedder(folder, seed, *, pooling=POOLING, prompts=None, length=48):
    """A sentence-transformers model, in the files that the library publishes."""
    model = tiny.build("bert", class_name="BertModel")
    tiny.save(tiny.tokenizer(), tiny.save(tiny.plant(model, "query", seed=seed) if seed else model, folder))
    list_modules(folder, Pooling=pooling, Dense={"in_features": 32, "out_features": 8, "bias": False})
    files = {
        "sentence_bert_config.json": {"max_seq_length": length},
        "config_sentence_transformers.json": {"__version__": {"pytorch": f"2.{seed}"}, "prompts": prompts or {}},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    save_file({"linear.weight": torch.randn(8, 32, generator=torch.Generator().manual_seed(seed))}, folder / DENSE)
    return folder


def list_modules(folder, **configs):
    """The modules that follow the transformer, each by its class."""
    kinds = {"": "Transformer"} | {f"{at}_{kind}": kind for at, kind in enumerate(configs, 1)}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(kinds.items())
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    for path, kind in list(kinds.items())[1:]:
        (folder / path).mkdir(exist_ok=True)
        (folder / path / "config.json").write_text(json.dumps(configs[kind]))
    return folder


LINES = [" ".join(vocabs.WORDS[start : start + 3 + start]) + "s, Baling." for start in range(0, 24, 4)]
RERANKING = (
    "{% for turn in messages %}<s>{{ turn.role }}: {{ turn.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>judge:{% endif %}"
)


def wordpiece(**options):
    letters = "abcdefghijklmnopqrstuvwxyzB"
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *",.", *vocabs.OLD_WORDS, *letters]
    tokens += ["##ing", "##▁", *(f"##{letter}" for letter in letters)]
    return tf.BertTokenizer({token: index for index, token in enumerate(tokens)}, **options)


def unigram():
    trained = sentencepiece_model_pb2.ModelProto.FromString(_trained_unigram())
    pieces = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces += [(piece.piece, piece.score) for piece in trained.pieces[3:]]
    table = trained.normalizer_spec.precompiled_charsmap
    return tf.XLMRobertaTokenizer([*pieces, ("<mask>", 0.0)], _spm_precompiled_charsmap=table)


@cache
def _trained_unigram():
    written, options = io.BytesIO(), {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(LINES), model_writer=written, **options)
    return written.getvalue()


def _byte_level(processor):
    tokenizer = vocabs.byte_level(first=("<s>", "<pad>", "</s>"))
    tokenizer.backend_tokenizer.post_processor = processor
    return tokenizer


def _framed(single, pair):
    return _byte_level(processors.TemplateProcessing(single, pair, [("<s>", 0), ("</s>", 2)]))


SIZES = tiny.TEXT | {"vocab_size": 512, "max_position_embeddings": 256, "initializer_range": 0.2}
MODERN = {"num_hidden_layers": 4, "local_attention": 8, "global_attn_every_n_layers": 2, "classifier_pooling": "mean"}
MODERN |= {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "cls_token_id": 0, "sep_token_id": 2}
FAMILIES = {
    "bert": ("Bert", SIZES, wordpiece),
    "distilbert": ("DistilBert", SIZES | {"hidden_dim": 48}, wordpiece),
    "roberta": ("Roberta", SIZES, lambda: _byte_level(processors.RobertaProcessing(("</s>", 2), ("<s>", 0)))),
    "xlm-roberta": ("XLMRoberta", SIZES | {"type_vocab_size": 1}, unigram),
    "nomic-bert": ("NomicBert", SIZES, wordpiece),
    "modernbert": ("ModernBert", SIZES | MODERN, lambda: _framed("<s> $A </s>", "<s> $A </s> $B </s>")),
    "qwen3": ("Qwen3", ggufs.SIZES | {"vocab_size": 512, "pad_token_id": 1}, lambda: _framed("$A </s>", "$A $B </s>")),
}
"""Each family's classes, sizes and tokenizer."""


def save(name, folder, head="Model", tokenizer=None, **settings):
    """`head` ends the name of the class."""
    prefix, sizes, usual = FAMILIES[name]
    model_class = getattr(tf, prefix + head)
    torch.manual_seed(0)
    model = tiny.disturb(model_class(model_class.config_class(**sizes | settings)).eval(), size=0.05)
    return ggufs.save(model, folder, tokenizer or usual())


def judge():
    """The tokenizer of a language model that is asked whether a document answers a query."""
    tokenizer = vocabs.byte_level(first=("<s>", "<pad>", "</s>"))
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.chat_template = RERANKING
    return tokenizer
