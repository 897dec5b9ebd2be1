"""A tiny classifier, labelled rows for it, and its logits in stock transformers."""

import torch
import transformers as tf

from support import tiny
from support.temperatures import loss, optimum

LABELS = ["Bad", "Fair", "Good"]
TEXTS = [text for length in (3, 5, 9) for text in tiny.sentences(20, length=length, seed=length)]


def classifier(folder, family="bert-classifier", labels=LABELS, *, dtype=torch.float32, **settings):
    model = tiny.build(family, id2label=dict(enumerate(labels)), initializer_range=0.3, **settings)
    return tiny.save(tiny.tokenizer(), tiny.save(model.to(dtype), folder))


def stock_logits(folder, texts=TEXTS):
    model, tokenizer = tiny.load(folder), tf.AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        inputs = (tokenizer(*[text] if isinstance(text, str) else text, return_tensors="pt") for text in texts)
        return torch.cat([model(**one).logits for one in inputs]).double()


def sampled(logits, temperature=2.0):
    probabilities = (torch.as_tensor(logits) / temperature).softmax(-1)
    return torch.multinomial(probabilities, 1, generator=torch.Generator().manual_seed(0))[:, 0].tolist()


def best(logits, labels):
    return optimum(lambda t: loss([{"logits": z, "label": y} for z, y in zip(logits, labels, strict=True)], t))


def labelled(path, labels, texts=TEXTS):
    return tiny.write_rows(path, [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)])
