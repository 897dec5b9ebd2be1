"""`extract --text` and `extract --budget`."""

import re

import pytest
import torch

import regraft
from regraft import RegraftError
from support import tiny
from support.texts import saved

NARROW = range(4, 12)


@pytest.fixture
def pair(tmp_path):
    tuned = tiny.disturb(tiny.build(), "proj", size=0.03)
    return saved(tiny.build(), tmp_path / "base"), saved(tuned, tmp_path / "tuned")


@pytest.fixture
def text(tmp_path):
    return tiny.write_rows(tmp_path / "text.jsonl", tiny.sentences(40, words=NARROW))


class TestExtractWithText:
    @pytest.mark.parametrize(("family", "part"), [("llama", "proj"), ("gpt2", ".h."), ("t5", "Attention")])
    def test_text_beats_the_plain_svd(self, family, part, text, tmp_path, out):
        base = saved(tiny.build(family), tmp_path / "base")
        tuned = saved(tiny.disturb(tiny.build(family), part, size=0.02), tmp_path / "tuned")
        unseen = tiny.write_rows(tmp_path / "unseen.jsonl", tiny.sentences(20, words=NARROW, seed=5))
        found = []
        for source in (None, text):
            result = regraft.extract(base, tuned, out, rank=6, text=source, overwrite=True)
            found.append(regraft.compare(tuned, f"{base}+{out}", text=unseen).rows[0].kl.value)
        assert found[1] < 0.6 * found[0]
        assert result.fit.texts[0].held_out == 10
        assert result.fit.steps[0].divergence > result.fit.final.divergence
        assert regraft.verify(out, [base, tuned, text]).ok

    @pytest.mark.parametrize("limit", [{"rank": 4}, {"budget": "12KB"}])
    def test_a_fit_that_does_worse_gives_the_plain_svd(self, limit, pair, text, tmp_path, out, monkeypatch):
        regraft.extract(*pair, tmp_path / "plain", **limit)

        def misleading(hessian):
            whole = hessian.lower.tril() + hessian.lower.tril(-1).T
            return (whole + 1e-4 * torch.eye(len(whole), device=whole.device)).inverse()

        monkeypatch.setattr("regraft.lora.extraction.on_text.root_of", misleading)
        monkeypatch.setattr("regraft.fitting.distill.train", lambda *_: False)
        assert regraft.extract(*pair, out, text=text, **limit).fit.final.name == "plain"
        tiny.assert_same_bits(out, tmp_path / "plain")

    def test_a_lora_is_recovered_whole_whatever_the_text(self, base, tuned, text, out):
        tiny.save(tiny.tokenizer(), base)
        result = regraft.extract(base, tuned, out, text=text)
        assert (result.rank, result.worst_error < 1e-5, result.fit.final.divergence < 1e-6) == (2, True, True)

    @pytest.mark.parametrize(("family", "missed"), [("mixtral", "experts"), ("llava", "vision_tower")])
    @pytest.mark.parametrize("limit", [{"rank": 2}, {"budget": "70KB"}])
    def test_what_the_text_does_not_reach_is_named(self, family, missed, limit, text, tmp_path, out):
        base = saved(tiny.build(family), tmp_path / "base")
        tuned = saved(tiny.disturb(tiny.build(family), "_proj"), tmp_path / "tuned")
        assert any(missed in note for note in regraft.extract(base, tuned, out, text=text, **limit).notes)
        tiny.in_peft(tiny.load(base), out)

    @pytest.mark.parametrize("family", ["bert-classifier", "nomic-bert"])
    def test_a_model_that_cannot_write(self, family, tmp_path, out):
        base = saved(tiny.build(family), tmp_path / "base")
        tuned = saved(tiny.disturb(tiny.build(family), "layer"), tmp_path / "tuned")
        assert "cannot write" in regraft.extract(base, tuned, out, text="self", rank=2).notes[0]


class TestBudget:
    @pytest.mark.parametrize("family", ["llama", "mixtral", "opt"])
    @pytest.mark.parametrize("options", [{}, {"text": "self", "max_tokens": 500}, {"dtype": "bf16"}])
    def test_the_stated_minimum_is_true_and_any_budget_is_kept(self, family, options, tmp_path, out):
        base = saved(tiny.build(family), tmp_path / "base")
        tuned = saved(tiny.disturb(tiny.build(family)), tmp_path / "tuned")
        with pytest.raises(RegraftError, match="too small") as refusal:
            regraft.extract(base, tuned, out, budget=100, **options)
        least = int(re.search(r"(\d+) bytes", str(refusal.value))[1])
        for budget, tables_are_whole in ((least, False), (least + 1000, False), (least + 150_000, True)):
            result = regraft.extract(base, tuned, out, budget=budget, overwrite=True, **options)
            assert (out / "adapter_model.safetensors").stat().st_size <= budget
            assert ("lm_head.weight" in result.carried) == tables_are_whole
            regraft.apply(base, out, tmp_path / "merged", overwrite=True)
            tiny.assert_same_outputs(tiny.in_peft(tiny.load(base), out), tiny.load(tmp_path / "merged"))

    def test_ranks_go_where_the_change_is(self, base, tmp_path, out):
        model = tiny.disturb(tiny.disturb(tiny.build(), "0.mlp.up_proj", size=0.05), "1.mlp.up_proj", size=0.001)
        result = regraft.extract(base, tiny.save(model, tmp_path / "tuned"), out, budget="6KB")
        large, small = (module.rank for module in result.modules)
        assert large > 5 * small
        assert (out / "adapter_model.safetensors").stat().st_size > 6000 - 320

    @pytest.mark.parametrize("module", ["0.mlp.up_proj", "0.mlp.down_proj"])
    def test_a_high_rank_is_as_good_as_a_full_svd(self, module, base, tmp_path, out):
        before, after = tiny.build(), tiny.disturb(tiny.build(), module)
        (fitted,) = regraft.extract(base, tiny.save(after, tmp_path / "tuned"), out, budget="6KB").modules
        name = f"model.layers.{module}.weight"
        values = torch.linalg.svdvals(after.state_dict()[name] - before.state_dict()[name])
        assert len(values) / 3 <= fitted.rank < len(values)
        assert fitted.error == pytest.approx(float(values[fitted.rank :].norm() / values.norm()), rel=1e-3)

    def test_no_rank_is_spent_on_noise(self, base, tuned, out):
        assert {module.rank for module in regraft.extract(base, tuned, out, budget="1GB").modules} == {2}

    @pytest.mark.parametrize("options", [{"rank": 4}, {"exact": True}, {"portable": True}, {"budget": "1,5MB"}])
    def test_options_that_clash(self, options, base, tuned, out):
        with pytest.raises(RegraftError, match="--budget"):
            regraft.extract(base, tuned, out, **{"budget": "1MB"} | options)
