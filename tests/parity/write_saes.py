"""Run in the peers' environment: each library writes small SAEs, loads them again, and encodes and decodes."""

# ruff: noqa: E402
import json
import sys
from pathlib import Path
from unittest.mock import MagicMock

# dictionary_learning imports nnsight for its activation buffer, which is not used here and needs an old transformers.
sys.modules["nnsight"] = MagicMock()

import sae_lens
import torch
from dictionary_learning import dictionary
from dictionary_learning.trainers import batch_top_k, matryoshka_batch_top_k, top_k
from safetensors.torch import save_file
from sparsify import SparseCoder, SparseCoderConfig

WIDTH, FEATURES, K = 32, 512, 4
torch.manual_seed(0)
torch.set_grad_enabled(False)
X = 3 * torch.randn(200, WIDTH) + 0.5


def disturbed(sae):
    """As if trained: no bias is zero, no decoder row has unit norm, and thresholds bite."""
    for name, tensor in sae.state_dict().items():
        if "threshold" in name:
            tensor.copy_(0.5 + torch.rand(tensor.shape))
        elif tensor.is_floating_point():
            tensor.copy_(0.2 * torch.randn(tensor.shape))
    return sae


def record(folder, acts, rebuilt):
    save_file({"x": X, "acts": acts.contiguous(), "rebuilt": rebuilt.contiguous()}, folder / "expected")


def write_saelens(root):
    size = {"d_in": WIDTH, "d_sae": FEATURES}
    cases = {
        "standard": ("Standard", {}),
        "no-subtraction": ("Standard", {"apply_b_dec_to_input": False}),
        "constant-norm": ("Standard", {"normalize_activations": "constant_norm_rescale"}),
        "layer-norm": ("TopK", {"k": K, "normalize_activations": "layer_norm"}),
        "topk": ("TopK", {"k": K}),
        "topk-rescaled": ("TopK", {"k": K, "rescale_acts_by_decoder_norm": True}),
        "abstopk": ("AbsTopK", {"k": K}),
        "jumprelu": ("JumpReLU", {}),
        "gated": ("Gated", {}),
        "batchtopk": ("BatchTopKTraining", {"k": K}),
        "matryoshka": ("MatryoshkaBatchTopKTraining", {"k": K, "matryoshka_widths": [128, FEATURES]}),
    }
    for name, (kind, settings) in cases.items():
        folder, config = root / f"saelens-{name}", getattr(sae_lens, f"{kind}SAEConfig")(**size, **settings)
        sae = disturbed(getattr(sae_lens, f"{kind}SAE")(config))
        sae.save_inference_model(folder) if "Training" in kind else sae.save_model(folder)
        sae = sae_lens.SAE.load_from_disk(folder)
        record(folder, acts := sae.encode(X), sae.decode(acts))


def write_dictionary_learning(root):
    cases = {
        dictionary.AutoEncoder: (),
        dictionary.AutoEncoderNew: (),
        dictionary.GatedAutoEncoder: (),
        dictionary.JumpReluAutoEncoder: (),
        top_k.AutoEncoderTopK: (K,),
        batch_top_k.BatchTopKSAE: (K,),
        matryoshka_batch_top_k.MatryoshkaBatchTopKSAE: (K, [128, FEATURES - 128]),
    }
    for kind, settings in cases.items():
        folder = root / f"dictionary-{kind.__name__}"
        folder.mkdir()
        torch.save(disturbed(kind(WIDTH, FEATURES, *settings)).state_dict(), folder / "ae.pt")
        (folder / "config.json").write_text(json.dumps({"trainer": {"dict_class": kind.__name__}}))
        sae = kind.from_pretrained(folder / "ae.pt")
        record(folder, acts := sae.encode(X), sae.decode(acts))


def write_sparsify(root):
    for activation in ("topk", "groupmax"):
        folder, config = root / f"sparsify-{activation}", SparseCoderConfig(activation, FEATURES // WIDTH, k=K)
        disturbed(SparseCoder(WIDTH, config)).save_to_disk(folder)
        sae = SparseCoder.load_from_disk(folder)
        values, indices, _ = sae.encode(X)
        record(folder, torch.zeros(len(X), FEATURES).scatter(1, indices, values), sae.decode(values, indices))


if __name__ == "__main__":
    for write in (write_saelens, write_dictionary_learning, write_sparsify):
        write(Path(sys.argv[1]))
