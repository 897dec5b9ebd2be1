"""Train a small TopK SAE on one layer of a model with EleutherAI's sparsify. It needs eai-sparsify, and not regraft."""

import argparse
from pathlib import Path

import torch
from sparsify import SparseCoder, SparseCoderConfig
from transformers import AutoModel, AutoTokenizer

WINDOW, FEATURES, K, STEPS, BATCH = 32, 2048, 16, 600, 512
MOST_WINDOWS = 2048


def activations(name: str, module: str, text: str) -> torch.Tensor:
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    ids = torch.tensor(tokenizer(text, verbose=False).input_ids)
    windows = ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)
    windows = windows[torch.randperm(len(windows))[:MOST_WINDOWS]]
    states = []
    model.get_submodule(module).register_forward_hook(lambda _module, _inputs, output: states.append(output[:, 1:]))
    with torch.no_grad():
        for batch in windows.split(64):
            model(torch.nn.functional.pad(batch, (1, 0), value=tokenizer.bos_token_id))
    return torch.cat(states).flatten(0, 1)


def train(hidden: torch.Tensor) -> SparseCoder:
    sae = SparseCoder(hidden.shape[1], SparseCoderConfig(num_latents=FEATURES, k=K))
    sae.b_dec.data = hidden.mean(0)
    optimiser = torch.optim.Adam(sae.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.05, STEPS)
    for step in range(STEPS):
        loss = sae(hidden[torch.randint(len(hidden), (BATCH,))]).fvu
        loss.backward()
        sae.remove_gradient_parallel_to_decoder_directions()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
        sae.set_decoder_norm_to_unit_norm()
        if (step + 1) % 200 == 0:
            print(f"   step {step + 1}: {1 - loss.item():.1%} of the variance explained", flush=True)
    return sae


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("output", type=Path, help="a folder named after the module to read, such as sae/h.2")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    hidden = activations(arguments.model, arguments.output.name, arguments.text.read_text(encoding="utf-8"))
    train(hidden).save_to_disk(arguments.output)
