"""What the `sae` commands are timed against: a bank made a feature at a time, and a scan that keeps nothing."""

import json
import os
import random
import sys
from contextlib import suppress
from pathlib import Path

import torch
import transformers

WINDOW, BATCH, TARGETS = 32, 32, 3


def bank(sae: str, max_acts: str, model: str, output: str) -> None:
    """maemm's recipe. It does not hash, and does not look for near-duplicates."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    encoder, tables = torch.load(sae)["encoder.weight"], torch.load(max_acts)
    peaks = tables["max_acts"].amax(2)
    alive = (peaks.amax(1) > 0).nonzero()[:, 0].tolist()
    random.Random(0).shuffle(alive)
    held_out, train, rows = sorted(alive[: len(alive) // 2]), sorted(alive[len(alive) // 2 :]), 0
    (folder := Path(output)).mkdir()
    with (folder / "vecs.f32").open("wb") as vectors, (folder / "records.jsonl").open("w") as records:
        for feature in train:
            direction = torch.nn.functional.normalize(encoder[feature], dim=0).numpy().tobytes()
            for slot in peaks[feature].argsort(descending=True, stable=True)[:TARGETS].tolist():
                if (peak := peaks[feature, slot].item()) <= 0:
                    break
                text = tokenizer.decode(tables["max_tokens"][feature, slot].tolist(), skip_special_tokens=True).strip()
                if len(text) >= 3:
                    vectors.write(direction)
                    record = {"vec_idx": rows, "target_text": text, "feature": feature, "act": round(peak, 3)}
                    records.write(json.dumps(record) + "\n")
                    rows += 1
        for file in (vectors, records):
            file.flush()
            os.fsync(file.fileno())
    (folder / "split.json").write_text(json.dumps({"train": train, "eval": held_out}))


class Encoded(Exception):
    """Ends the forward pass."""


def scan(name: str, sae: str, text: str, layer: str) -> None:
    """The forward passes up to the layer, and the encoder's products."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name)
    weights = torch.load(sae, mmap=True)

    def encode(_module: object, _inputs: object, hidden: torch.Tensor) -> None:
        torch.nn.functional.linear(hidden[:, 1:].flatten(0, 1), weights["encoder.weight"], weights["encoder.bias"])
        raise Encoded

    model.h[int(layer)].register_forward_hook(encode)
    documents = tokenizer(Path(text).read_text(encoding="utf-8").splitlines(), verbose=False).input_ids
    ids = torch.tensor([token for document in documents for token in document])
    windows = torch.nn.functional.pad(
        ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW), (1, 0), value=tokenizer.bos_token_id
    )
    with torch.inference_mode():
        for batch in windows.split(BATCH):
            with suppress(Encoded):
                model(batch, use_cache=False)


if __name__ == "__main__":
    {"bank": bank, "scan": scan}[sys.argv[1]](*sys.argv[2:])
