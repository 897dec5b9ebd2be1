"""`prune --layers`, judged by stock transformers."""

import pytest
import torch

import regraft
from regraft import RegraftError
from support import pruned, tiny
from support.fits import stock_kl, watch_splits
from support.pruned import model_of, prune
from support.texts import saved


def with_idle(model, *layers):
    """These layers add next to nothing to the residual stream."""
    for name, weight in model.named_parameters():
        if any(f".{layer}." in name for layer in layers) and ("o_proj" in name or "down_proj" in name):
            weight.data *= 1e-4
    return model


@pytest.mark.parametrize("idle", [[1, 4], [2, 3]], ids=["apart", "in a run"])
def test_the_layers_that_do_least_go(idle, tmp_path, out, monkeypatch):
    pruned.without_repair(monkeypatch)
    whole = with_idle(model_of("LlamaForCausalLM", num_hidden_layers=6), *idle)
    assert prune(saved(whole, tmp_path / "whole"), out, layers=4).layers.dropped == idle
    torch.testing.assert_close(tiny.outputs(tiny.load(out)), tiny.outputs(whole), atol=2e-3, rtol=0)


def test_a_hybrid_loses_whole_periods(tmp_path, out, monkeypatch):
    pruned.without_repair(monkeypatch)
    whole = with_idle(model_of("SmolLM3ForCausalLM", num_hidden_layers=6, no_rope_layer_interval=2), 0, 2, 3)
    folder = saved(whole, tmp_path / "whole")
    with pytest.raises(RegraftError, match=r"whose kinds repeat every 2\. Keep 2, 4 or 6"):
        prune(folder, out, layers=3)
    assert prune(folder, out, layers="70%").layers.dropped == [2, 3]
    assert tiny.read_json(out / "config.json")["no_rope_layers"] == [1, 0, 1, 0]


def test_a_list_with_no_period_follows_and_keeps_a_layer_of_each_kind(tmp_path, out, monkeypatch):
    pruned.without_repair(monkeypatch)
    kinds = ["conv", "conv", "full_attention", "conv", "conv"]
    folder = saved(model_of("Lfm2ForCausalLM", num_hidden_layers=5, layer_types=kinds), tmp_path / "whole")
    with pytest.raises(RegraftError, match=r"a kind of layer would be gone\. Keep 2 to 5"):
        prune(folder, out, layers=1)
    dropped = prune(folder, out, layers=3).layers.dropped
    output = tiny.load(out)
    assert output.config.layer_types == [kind for layer, kind in enumerate(kinds) if layer not in dropped]
    assert output.generate(tiny.IDS["input_ids"], max_new_tokens=2, min_new_tokens=2).shape[1] == 22


@pytest.mark.parametrize("family", ["llava", "bart", "bert-classifier"])
def test_only_the_text_model_or_the_decoder_is_cut_and_repaired(family, tmp_path, out):
    whole = tiny.build(family)
    result = prune(saved(whole, tmp_path / "whole"), out, layers=1)
    gone = whole.state_dict().keys() - tiny.load(out).state_dict().keys()
    stack = {"llava": "language_model.layers.1.", "bart": "decoder.layers.1.", "bert-classifier": "layer.1."}[family]
    assert gone and all(stack in name for name in gone)
    assert result.fit.final.divergence <= result.fit.steps[0].divergence


def test_the_repair_is_measured_as_saved_and_is_that_of_a_slice_recipe(tmp_path, out, monkeypatch):
    splits, whole = watch_splits(monkeypatch), model_of("LlamaForCausalLM", num_hidden_layers=4)
    folder, text = (
        saved(whole, tmp_path / "whole"),
        [{"text": line} for line in tiny.sentences(120, words=range(4, 20))],
    )
    result = prune(folder, out, layers=3, text=text, max_tokens=2400)
    cut, final = result.fit.steps[0], result.fit.final
    assert final.divergence < 0.7 * cut.divergence
    assert final.scores[0].divergence == pytest.approx(stock_kl(whole, tiny.load(out), splits[0].held_out), rel=1e-3)

    kept = [layer for layer in range(4) if layer not in result.layers.dropped]
    slices = [{"sources": [{"model": str(folder), "layer_range": [layer, layer + 1]}]} for layer in kept]
    recipe = {"merge_method": "passthrough", "slices": slices}
    regraft.merge(recipe, tmp_path / "sliced", text=[text], max_tokens=2400)
    tiny.assert_same_bits(out, tmp_path / "sliced")
