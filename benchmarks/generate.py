"""Prints the seconds that regraft takes to sample from a model, once that is open. `fit_scale.py` runs this."""

import sys
import time

from regraft.data.conversations import Passage, Turn
from regraft.models.running.generation import answer
from regraft.models.running.memory import open_running
from regraft.workspace import Workspace

folder, memory, *counts = sys.argv[1:]
sequences, prompt, generated = map(int, counts)
with Workspace("generate", {"memory": memory}) as work:
    work.use_torch()
    checkpoint = work.load(work.open_model("model", folder))
    (model,) = open_running(work.runner, work.classes, [checkpoint], tokens=sequences, whole=True)
    prompts = [Passage((Turn("user", " the" * (prompt - 1)),))] * sequences
    answer(model, prompts[:1], work.scratch, longest=2, seed=0)  # The first use compiles a kernel.
    began = time.perf_counter()
    answers = answer(model, prompts, work.scratch, longest=generated, seed=0)
    print(time.perf_counter() - began)
    assert {len(one.generated) for one in answers} == {generated}
    assert len(model.encoder.prompt_ids(prompts[0])) == prompt
