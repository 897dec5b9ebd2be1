"""A config in a sidecar keeps its infinite values, which strict JSON has no way to write."""

import json
import math

import pytest

import regraft
from regraft import RegraftError
from support import tiny


@pytest.fixture(params=[math.inf, {"__float__": "Infinity"}], ids=["as published", "as transformers saves it"])
def pair(request, tmp_path):
    sizes = {"num_heads": 8, "head_dim": 8, "n_groups": 1, "state_size": 8}
    for name in ("base", "tuned"):
        model = tiny.build("mamba", class_name="Mamba2ForCausalLM", **sizes)
        tiny.save(tiny.plant(model, "in_proj") if name == "tuned" else model, tmp_path / name)
        tiny.edit_json(tmp_path / name / "config.json", time_step_limit=[0.0, request.param], clip=request.param)
    tiny.edit_json(tmp_path / "tuned/config.json", eos_token_id=5)  # So the config travels.
    return tmp_path / "base", tmp_path / "tuned"


@pytest.mark.parametrize("has_null", [False, True])
def test_an_infinite_limit(has_null, pair, out, tmp_path):
    regraft.extract(*pair, adapter := tmp_path / "adapter")
    if has_null:
        sidecar = (adapter / "regraft_adapter.json").read_text()
        (adapter / "regraft_adapter.json").write_text(json.dumps(json.loads(sidecar, parse_constant=lambda _: None)))
    assert regraft.apply(pair[0], adapter, out).bound
    merged = tiny.load(out)
    assert (list(merged.config.time_step_limit), merged.config.eos_token_id) == ([0.0, math.inf], 5)
    tiny.assert_same_outputs(merged, tiny.load(pair[1]))
    tiny.edit_json(pair[0] / "config.json", time_step_limit=[0.0, 0.1])
    with pytest.raises(RegraftError, match="time_step_limit"):
        regraft.apply(pair[0], adapter, tmp_path / "other")
