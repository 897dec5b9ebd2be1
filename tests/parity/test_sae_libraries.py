"""SAEs that sae-lens, dictionary-learning and eai-sparsify wrote encode here as they do there."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from regraft.sae.autoencoder import read_whole
from regraft.tensors.reader import Reader
from support import saes

PEER = os.environ.get("REGRAFT_PEER_SAE")
pytestmark = pytest.mark.skipif(not PEER, reason="REGRAFT_PEER_SAE names no environment with the three libraries")
CASES = {
    "saelens": "standard no-subtraction constant-norm layer-norm topk topk-rescaled abstopk jumprelu gated batchtopk "
    "matryoshka",
    "dictionary": "AutoEncoder AutoEncoderNew GatedAutoEncoder JumpReluAutoEncoder AutoEncoderTopK BatchTopKSAE "
    "MatryoshkaBatchTopKSAE",
    "sparsify": "topk groupmax",
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saes")
    subprocess.run([Path(PEER, "bin", "python"), Path(__file__).with_name("write_saes.py"), folder], check=True)
    return folder


@pytest.mark.parametrize("case", [f"{library}-{name}" for library, names in CASES.items() for name in names.split()])
def test_activations_and_reconstruction(case, written):
    sae, expected = saes.loaded(written / case), load_file(written / case / "expected")
    acts = sae.encode(expected["x"])
    assert 0 < (acts != 0).float().mean() < 0.6
    assert (acts != 0).equal(expected["acts"] != 0)
    torch.testing.assert_close(acts, expected["acts"], atol=1e-5, rtol=1e-5)
    rebuilt = sae.reconstruct(expected["x"], read_whole(Reader(), sae.layout.decoder))
    torch.testing.assert_close(rebuilt, expected["rebuilt"], atol=1e-4, rtol=1e-4)
