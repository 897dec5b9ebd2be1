"""AutoRound's GGUF export, for its own environment: MODEL TEXT OUTPUT MIX ITERATIONS CONTEXT."""

import sys
from pathlib import Path

from auto_round import AutoRound
from transformers import AutoTokenizer

model, text, output, mix, iterations, context = sys.argv[1:]
ids = AutoTokenizer.from_pretrained(model)(Path(text).read_text(), return_tensors="pt").input_ids
chunks = [chunk for chunk in ids.split(int(context), dim=1) if chunk.shape[1] == int(context)]
scheme = f"gguf:{mix.lower()}"
rounding = AutoRound(
    model,
    scheme=scheme,
    iters=int(iterations),
    dataset=chunks,
    nsamples=len(chunks),
    seqlen=int(context),
    device_map="cpu",
)
rounding.quantize_and_save(output, format=scheme)
