"""regraft's idea of a model's names and identity, against what transformers really loads and saves."""

import pytest
import torch
import transformers as tf

import regraft
from regraft.engine.runner import Runner
from regraft.inputs import open_model
from regraft.models.classes import Classes
from regraft.models.identity import identify
from regraft.models.view import view_of
from regraft.tensors.reader import Reader
from support import tiny


def fingerprint(folder):
    with Runner(1) as runner:
        return identify(runner, Classes(), open_model(folder).base)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_names_convert_both_ways_as_in_transformers(family, tmp_path):
    model = tiny.build(family)
    default = tiny.save(model, tmp_path / "default")
    for folder in (default, tiny.save(model, tmp_path / "as_in_memory", save_original_format=False)):
        checkpoint = open_model(folder).base
        with Runner(1) as runner:
            view = view_of(runner, checkpoint, Classes().own(checkpoint))
        for values, expected in ((view.tensors, model.state_dict()), (view.as_saved(), tiny.tensors_in(default))):
            torch.testing.assert_close(
                {name: Reader().whole(values[name]) for name in values}, expected, atol=0, rtol=0
            )


class TestFingerprint:
    @pytest.mark.parametrize("family", ["qwen2-tied", "mixtral", "nomic-bert"])
    @pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
    def test_saving_another_way_keeps_it(self, family, dtype, tmp_path):
        model = tiny.build(family).to(dtype)
        first = tiny.save(model, tmp_path / "first")
        upcast = tiny.save(model.float(), tmp_path / "upcast", max_shard_size="20KB", save_original_format=False)
        assert fingerprint(first) == fingerprint(upcast)

    def test_a_stored_alias_a_stale_buffer_and_a_missing_prefix_keep_it(self, tmp_path):
        folder = tiny.save(tiny.build("gpt2"), tmp_path)
        before = fingerprint(folder)
        tiny.edit_tensors(folder, lambda own: {k.removeprefix("transformer."): v for k, v in own.items()})
        more = {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}
        tiny.edit_tensors(folder, lambda own: own | more | {"lm_head.weight": own["wte.weight"].clone()})
        assert fingerprint(folder) == before

    @pytest.mark.parametrize(
        "change",
        [
            lambda own: own["model.norm.weight"].view(torch.int32)[0].add_(1),
            lambda own: {name: tensor.bfloat16() for name, tensor in own.items()},
        ],
    )
    def test_any_other_value_changes_it(self, change, base):
        before = fingerprint(base)
        tiny.edit_tensors(base, change)
        assert fingerprint(base) != before


def test_a_config_that_names_no_class(base, tuned, out):
    for folder in (base, tuned):
        tiny.edit_json(folder / "config.json", architectures=None)
    result = regraft.extract(base, tuned, out)
    assert (result.task_type, result.warnings) == ("CAUSAL_LM", [])


CUSTOM_CODE = """
from pathlib import Path
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

Path({marker!r}).touch()

class OddConfig(PreTrainedConfig):
    model_type = "odd"

class OddModel(PreTrainedModel):
    config_class = OddConfig

    def __init__(self, config):
        super().__init__(config)
        self.blocks = nn.ModuleList([nn.ModuleDict({{"mix": Conv1D(16, 16)}})])
        self.post_init()
"""


def test_a_models_own_code_runs_only_when_trusted(tmp_path, monkeypatch):
    change, marker = tiny.noise(16, 1) @ torch.ones(1, 16), tmp_path / "ran"
    for name, weight in (("base", torch.eye(16)), ("tuned", torch.eye(16) + change)):
        folder = tiny.save(tiny.build(), tmp_path / name)
        tiny.edit_tensors(folder, lambda _, w=weight: {"blocks.0.mix.weight": w, "blocks.0.mix.bias": torch.ones(16)})
        (folder / "odd.py").write_text(CUSTOM_CODE.format(marker=str(marker)))
        (folder / "config.json").write_text('{"model_type": "odd", "architectures": ["OddModel"]}')
        tiny.edit_json(folder / "config.json", auto_map={"AutoConfig": "odd.OddConfig", "AutoModel": "odd.OddModel"})
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    assert "--trust-remote-code" in regraft.extract(base, tuned, tmp_path / "unchecked").warnings[0]
    assert not marker.exists()

    assert not regraft.extract(base, tuned, tmp_path / "adapter", trust_remote_code=True).warnings
    model = tiny.in_peft(tf.AutoModel.from_pretrained(base, trust_remote_code=True), tmp_path / "adapter")
    torch.testing.assert_close(model.merge_and_unload().blocks[0].mix.weight, torch.eye(16) + change)
