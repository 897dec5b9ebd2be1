"""The KL divergence between two models as a one-off script gets it: both in memory, on padded batches."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

BATCH = 8

first, second, text, dtype, device = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(first, pad_token="<|endoftext|>")
models = [AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device) for model in (first, second)]
passages = [json.loads(line)["text"] for line in Path(text).read_text().splitlines()]
total = count = 0
with torch.no_grad():
    for start in range(0, len(passages), BATCH):
        batch = tokenizer(passages[start : start + BATCH], padding=True, return_tensors="pt").to(device)
        is_real = batch.attention_mask.bool()
        wanted, given = (model(**batch, use_cache=False).logits[is_real].float().log_softmax(-1) for model in models)
        total += float((wanted.exp() * (wanted - given)).sum())
        count += len(wanted)
print(total / count)
