"""A tiny model as sentence-transformers saves it."""

import json

import torch
from safetensors.torch import save_file

from support import tiny

DENSE = "2_Dense/model.safetensors"
POOLING = {"word_embedding_dimension": 32, "pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}


def embedder(folder, seed, *, pooling=POOLING, prompts=None, length=48):
    """A sentence-transformers model, in the files that the library publishes."""
    model = tiny.build("bert", class_name="BertModel")
    tiny.save(tiny.tokenizer(), tiny.save(tiny.plant(model, "query", seed=seed) if seed else model, folder))
    kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}
    modules = [
        {"idx": at, "name": str(at), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for at, (path, kind) in enumerate(kinds.items())
    ]
    files = {
        "modules.json": modules,
        "1_Pooling/config.json": pooling,
        "2_Dense/config.json": {"in_features": 32, "out_features": 8, "bias": False},
        "sentence_bert_config.json": {"max_seq_length": length},
        "config_sentence_transformers.json": {"__version__": {"pytorch": f"2.{seed}"}, "prompts": prompts or {}},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    save_file({"linear.weight": torch.randn(8, 32, generator=torch.Generator().manual_seed(seed))}, folder / DENSE)
    return folder
