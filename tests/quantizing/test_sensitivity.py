"""The KL that is expected of each tensor's rounding, against the KL that it gives in transformers."""

import copy
import random
import statistics

import pytest
import torch

import regraft
from regraft.quantizing import allocation
from support import ggufs, tiny, vocabs
from support.fits import stock_kl, watch_splits


@pytest.mark.parametrize("name", ["llama3", "qwen3-moe", "gpt2"])
def test_a_tensors_cost_is_the_kl_of_rounding_it_alone(name, tmp_path, out, monkeypatch):
    # No gradient shows a change of route, so every expert is always chosen.
    settings = {"num_experts_per_tok": tiny.EXPERTS["num_local_experts"]} if "moe" in name else {}
    original, chooser, seen = ggufs.build(name, initializer_range=0.1, **settings), random.Random(0), []
    for matrix in (parameter for parameter in original.parameters() if parameter.ndim > 1):
        matrix.data *= torch.logspace(-1, 0.3, matrix.shape[-2])[:, None]  # So a curvature in the wrong row shows.
    folder, splits, costs_of = ggufs.save(original, tmp_path / "model"), watch_splits(monkeypatch), allocation.costs_of
    monkeypatch.setattr(allocation, "costs_of", lambda *given: seen.append((given[1], costs_of(*given))) or seen[0][1])
    text = tiny.write_rows(
        tmp_path / "text.jsonl", [" ".join(chooser.choices(vocabs.OLD_WORDS, k=40)) for _ in range(40)]
    )
    regraft.quantize(folder, out, budget="7bpw" if name != "gpt2" else "12bpw", text=text, no_self=True)
    regraft.quantize(folder, tmp_path / "Q8_0", to="Q8_0")
    regraft.merge([tmp_path / "Q8_0"], tmp_path / "back", method="passthrough")
    ((form, costs),), rounded, original = seen, tiny.load(tmp_path / "back").double(), original.double()
    original.set_experts_implementation("eager")

    ratios = {}
    for parameter, values in rounded.named_parameters():
        if expected := sum(costs[output]["Q8_0"] for output in form.outputs_of(parameter) if output in costs):
            changed = copy.deepcopy(original)
            changed.get_parameter(parameter).data = values.data
            ratios[parameter] = stock_kl(original, changed, splits[0].training[:8]) / expected
    assert len(ratios) >= 9
    assert 0.8 < statistics.median(ratios.values()) < 1.4
    # The estimate leaves out that one error adds up over tokens with alike inputs.
    assert {name: round(ratio, 2) for name, ratio in ratios.items() if not 0.5 < ratio < 2.5} == {}
