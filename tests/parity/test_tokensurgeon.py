"""Auditing what mergekit-tokensurgeon writes. REGRAFT_PEER_MERGEKIT names an environment that has it."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

import regraft
from support import tiny, vocabs
from support.vocabs import EMBEDDING, HEAD, findings


def surgeon(base, donor, out, *options):
    if not (environment := os.environ.get("REGRAFT_PEER_MERGEKIT")):
        pytest.skip("REGRAFT_PEER_MERGEKIT is not set")
    subprocess.run([Path(environment) / "bin" / "mergekit-tokensurgeon", base, donor, out, *options], check=True)
    return out


def test_a_sound_output_passes_and_has_the_rows_that_we_copy(tmp_path):
    base, donor = vocabs.pair(tmp_path)
    theirs = surgeon(base, donor, tmp_path / "theirs", "-k", "8")
    assert not findings(regraft.audit(base, donor, theirs, text=vocabs.prose(tmp_path / "text")))
    result = regraft.transplant(base, donor, tmp_path / "ours", method="omp", k=8)
    copied = [*vocabs.shared_and_new(base, donor)[1], *map(vocabs.ids_in(donor).get, result.by_role)]
    for name in (EMBEDDING, HEAD):
        assert torch.equal(*(tiny.tensors_in(own)[name][copied] for own in (theirs, tmp_path / "ours")))


def test_rows_that_explode_at_k_above_the_width_fail(tmp_path):
    base, donor = vocabs.pair(tmp_path)
    result = regraft.audit(base, donor, surgeon(base, donor, tmp_path / "theirs"), weights_only=True)
    assert "new rows" in findings(result)


@pytest.mark.hub
def test_the_model_that_plain_omp_destroys_fails(published, tmp_path):
    base = published("distilbert/distilgpt2")
    donor = vocabs.cut(published("HuggingFaceTB/SmolLM2-135M"), tmp_path / "donor", 12_000)
    result = regraft.audit(base, donor, surgeon(base, donor, tmp_path / "theirs", "-k", "8"), max_tokens=1000)
    assert "worse than mean rows" in findings(result)
