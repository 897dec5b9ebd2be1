"""Run by sentence-transformers' own Python: each model's embeddings of some texts, or its scores for pairs of them.

A job with `save` first makes the model one of the library's, and writes that to the folder that it names.
"""

import json
import sys

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling


def run(model, inputs, pooling=None, save=None, **options):
    is_reranker = not isinstance(inputs[0], str)
    if is_reranker:
        loaded = CrossEncoder(model, **options)
    elif pooling:
        trunk = Transformer(model)
        loaded = SentenceTransformer(modules=[trunk, Pooling(trunk.config.hidden_size, pooling)])
    else:
        loaded = SentenceTransformer(model)
    if save:
        loaded.save_pretrained(save, create_model_card=False)
    if is_reranker:
        return loaded.predict(inputs, batch_size=1, activation_fn=torch.nn.Identity()).tolist()
    return loaded.encode(inputs, batch_size=1).tolist()


if __name__ == "__main__":
    print(json.dumps({name: run(**job) for name, job in json.load(sys.stdin).items()}))
