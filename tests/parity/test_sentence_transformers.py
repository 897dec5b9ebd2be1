"""all-MiniLM-L6-v2's embeddings beside sentence-transformers' own."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from regraft.data.conversations import Passage
from regraft.models.running.memory import open_running
from regraft.workspace import Workspace

pytestmark = [
    pytest.mark.hub,
    pytest.mark.skipif(not os.environ.get("REGRAFT_PEER_EMBEDDINGS"), reason="run `make parity`"),
]
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LINES = ["Yes", "A graft joins a shoot to a rootstock.", "Où est la gare ?", "It rained, and then it stopped. " * 60]
"""The last is longer than the model reads."""
ENCODE = """
import json, sys
from sentence_transformers import SentenceTransformer
print(json.dumps(SentenceTransformer(sys.argv[1]).encode(json.load(sys.stdin)).tolist()))
"""


def test_the_embeddings_are_the_same_streamed_and_whole():
    python = Path(os.environ["REGRAFT_PEER_EMBEDDINGS"]).absolute() / "bin" / "python"
    done = subprocess.run([python, "-I", "-c", ENCODE, MODEL], input=json.dumps(LINES), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    for whole in (False, True):
        with Workspace("test", {}) as work:
            checkpoint = work.load(work.open_model("model", MODEL))
            (model,) = open_running(work.runner, work.classes, [checkpoint], tokens=1000, whole=whole)
            rows = {
                example.passage: row.cpu()
                for prediction in model.predict(model.batches([Passage.of(line) for line in LINES]))
                for example, row in zip(prediction.batch.examples, prediction.rows, strict=True)
            }
        ours = torch.stack([rows[number] for number in range(len(LINES))])
        torch.testing.assert_close(ours, torch.tensor(json.loads(done.stdout)), atol=1e-5, rtol=0)
