"""Mixtures of experts, judged by stock transformers."""

import json

import pytest
import torch
import transformers as tf
import yaml

import regraft
from regraft import RegraftError
from support import tiny
from support.cli import run
from support.fits import stock_kl, watch_splits
from support.merges import said
from support.skills import WORDS, make_family

PROMPTS = ["w4 w5 w6", "w7 w8"], ["w24 w25"]
QWEN2, QWEN3 = {"class_name": "Qwen2ForCausalLM"}, {"class_name": "Qwen3ForCausalLM"}
WINDOW = {"sliding_window": 4, "use_sliding_window": True}


def recipe(base, *experts, **settings):
    entries = [expert if isinstance(expert, dict) else {"source_model": expert} for expert in experts]
    return {"base_model": base, "experts": entries, "gate_mode": "random"} | settings


def prompted(family, **settings):
    pairs = zip(family.parents, PROMPTS, strict=True)
    entries = [{"source_model": model, "positive_prompts": prompts} for model, prompts in pairs]
    entries[0]["negative_prompts"] = ["w44 w45"]
    return recipe(family.base, *entries, **{"gate_mode": "hidden"} | settings)


def with_texts(family, **settings):
    entries = [{"source_model": model, "text": text} for model, text in zip(family.parents, family.texts, strict=False)]
    return recipe(family.base, *entries, gate_mode=None, **settings)


@pytest.fixture(scope="module")
def llamas(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("llamas"))


@pytest.mark.parametrize(
    ("dense", "settings", "class_name"),
    [
        ({"rms_norm_eps": 1e-3, "tie_word_embeddings": True}, {}, "MixtralForCausalLM"),
        ({"class_name": "MistralForCausalLM", "sliding_window": 4}, {"experts_per_token": 1}, "MixtralForCausalLM"),
        ({"head_dim": 16}, {"architecture": "qwen"}, "Qwen2MoeForCausalLM"),
        (QWEN2 | WINDOW | {"max_window_layers": 1}, {}, "Qwen2MoeForCausalLM"),
        (QWEN3 | {"head_dim": 16}, {"gate_mode": "uniform_random"}, "Qwen3MoeForCausalLM"),
        (QWEN3 | WINDOW | {"max_window_layers": 0}, {}, "Qwen3MoeForCausalLM"),
    ],
)
def test_identical_experts_give_the_dense_logits(dense, settings, class_name, tmp_path, out):
    base = tiny.save(tiny.build(**dense), tmp_path / "base")
    result = regraft.moe(recipe(base, base, base, base, **settings), out)
    assert said(result.warnings, "Every expert is")
    mixture = tiny.load(out)
    assert type(mixture).__name__ == result.architecture == class_name
    tiny.assert_same_outputs(mixture, tiny.load(base))
    assert tiny.tensors_in(out).keys() == tiny.tensors_in(tiny.save(mixture, tmp_path / "saved")).keys()
    assert regraft.verify(out).ok


def test_each_expert_is_its_models_mlp_and_the_rest_is_their_mean(llamas, out, adapter):
    models = [*llamas.parents, f"{llamas.base}+{adapter}"]
    result = regraft.moe(recipe(llamas.base, *models), out)
    mixture, base = tiny.load(out), tiny.tensors_in(llamas.base)
    for number, parent in enumerate(llamas.parents):
        for ours, theirs in zip(mixture.model.layers, tiny.load(parent).model.layers, strict=True):
            stacked = torch.cat([theirs.mlp.gate_proj.weight, theirs.mlp.up_proj.weight])
            assert torch.equal(ours.mlp.experts.gate_up_proj[number], stacked)
            assert torch.equal(ours.mlp.experts.down_proj[number], theirs.mlp.down_proj.weight)
        changes = {name: (tensor - base[name]).square().sum() for name, tensor in tiny.tensors_in(parent).items()}
        outside = sum(change for name, change in changes.items() if ".mlp." not in name) / sum(changes.values())
        assert result.experts[number].outside_mlps == pytest.approx(float(outside))
    assert result.experts[2].outside_mlps == 1
    regraft.merge(models, out / "mean")
    mean = tiny.tensors_in(out / "mean")
    assert all(torch.equal(tensor, mean[name]) for name, tensor in tiny.tensors_in(out).items() if name in base)


def test_loras_on_attention_are_merged_in(llamas, adapter, tmp_path, out):
    small = tiny.save(tiny.with_lora(tiny.build(), seed=5, target_modules=["q_proj", "v_proj"]), tmp_path / "other")
    base = tiny.save(tiny.tokenizer(), tiny.save(tiny.build().bfloat16(), tmp_path / "narrow"))
    for lora in (adapter, small):
        tiny.edit_json(lora / "adapter_config.json", lora_alpha=0.004)
    pairs = zip((adapter, small), PROMPTS, strict=True)
    experts = [{"source_model": f"{base}+{lora}", "positive_prompts": prompts} for lora, prompts in pairs]
    result = regraft.moe(recipe(base, *experts, gate_mode="hidden"), out)
    assert (result.dtype, said(result.warnings, "nothing to choose")) == ("float32", True)
    name, dense = "model.layers.0.self_attn.q_proj.weight", tiny.tensors_in(base)
    changes = [tiny.in_peft(tiny.load(base), lora).merge_and_unload().state_dict()[name] for lora in (adapter, small)]
    expected = sum(changes) / 2 - dense[name]
    assert (tiny.tensors_in(out)[name] - dense[name] - expected).norm() < 1e-3 * expected.norm()


def test_the_experts_give_the_template_and_stop_tokens(base, tmp_path, out):
    tiny.save(tiny.tokenizer(), base)
    chats = [tiny.save(tiny.build(eos_token_id=stop).half(), tmp_path / f"w{stop}") for stop in (5, 6)]
    for chat in chats:
        tiny.save(tiny.tokenizer(eos_token=chat.name, chat_template=chat.name), chat)
    for options, expected in (({}, ("w5", [5, 6])), ({"files_from": chats[1]}, ("w6", 6))):
        assert regraft.moe(recipe(base, *chats), out, overwrite=True, **options).dtype == "float32"
        found = tf.AutoTokenizer.from_pretrained(out).chat_template, tiny.load(out).generation_config.eos_token_id
        assert found == expected


def test_a_qwen_that_is_to_be_trained_starts_near_the_dense_model(tmp_path, out):
    base = tiny.save(tiny.build(**QWEN2), tmp_path / "base")
    regraft.moe(recipe(base, *[base] * 4, gate_mode="uniform_random"), out)
    ours, dense = (tiny.load(folder).model.layers[0].mlp for folder in (out, base))
    states = tiny.noise(1, 50, 32)
    assert ours.gate.weight.abs().max() < 32**-0.5
    assert 1 < ours(states).norm() / dense(states).norm() < 1.5


@pytest.mark.parametrize("mode", ["hidden", "hidden_avg", "cheap_embed"])
def test_a_router_points_from_the_negative_prompts_to_the_positive(llamas, out, mode):
    regraft.moe(prompted(llamas, gate_mode=mode), out)
    base, unit = tiny.load(llamas.base), lambda rows: torch.nn.functional.normalize(rows, dim=-1)

    def vector(prompts):
        ids = [torch.tensor([[1, *tiny.tokenizer()(prompt).input_ids]]) for prompt in prompts]
        states = [torch.cat(base(one, output_hidden_states=True).hidden_states[:-1]) for one in ids]
        if mode == "cheap_embed":
            return unit(sum(state[0].sum(0) for state in states)).expand(2, -1)
        return sum(state.mean(1) if mode == "hidden_avg" else state[:, -1] for state in states) / len(states)

    expected = unit(torch.stack([vector(PROMPTS[0]) - vector(["w44 w45"]), vector(PROMPTS[1])], dim=1))
    torch.testing.assert_close(torch.stack([layer.mlp.gate.weight for layer in tiny.load(out).model.layers]), expected)


@pytest.mark.parametrize("prompts", [["w9"], None])
def test_a_shared_expert_is_added(llamas, out, prompts):
    shared = {"source_model": llamas.parents[1], "residual_scale": 0.25, "positive_prompts": prompts}
    routed = [{"source_model": llamas.base, "positive_prompts": one} for one in PROMPTS]
    regraft.moe(recipe(llamas.base, *routed, shared_experts=[shared], gate_mode="cheap_embed"), out)
    ours, base, other = (tiny.load(folder).model.layers[1].mlp for folder in (out, llamas.base, llamas.parents[1]))
    states = tiny.noise(1, 5, 32)
    gate = ours.shared_expert_gate(states).sigmoid() if prompts else 1
    assert ours.shared_expert_gate.weight.norm().item() == pytest.approx(1 if prompts else 0, abs=1e-5)
    torch.testing.assert_close(ours(states), base(states) + gate * 0.25 * other(states))


def test_noise_is_seeded_and_each_experts_own(base, tmp_path, out):
    noisy = recipe(base, *[{"source_model": base, "noise_scale": 0.5}] * 2)
    regraft.moe(noisy, out, workers=1)
    regraft.moe(noisy, tmp_path / "again", workers=3)
    tiny.assert_same_bits(out, tmp_path / "again")
    stack, dense = tiny.load(out).model.layers[0].mlp.experts.down_proj, tiny.load(base).model.layers[0].mlp.down_proj
    noise = (stack - dense.weight).flatten(1).detach()
    torch.testing.assert_close(noise.cov(), 0.25 * torch.eye(2), atol=0.03, rtol=0)


class TestFitted:
    def test_it_follows_each_expert_on_new_text(self, llamas, tmp_path, out, monkeypatch):
        splits = watch_splits(monkeypatch)
        result = regraft.moe(with_texts(llamas), out)
        assert (result.gate_mode, result.shared_layers) == ("fitted", "fitted")
        regraft.moe(prompted(llamas), tmp_path / "prompted")
        mixture = tiny.load(out)
        fitted, usual = llamas.distances(mixture), llamas.distances(tiny.load(tmp_path / "prompted"))
        for number, expert in enumerate(result.experts):
            assert fitted[number] < usual[number] / 4
            wanted = stock_kl(tiny.load(llamas.parents[number]), mixture, splits[number].held_out)
            assert result.fit.final.scores[number].divergence == pytest.approx(wanted, rel=2e-3)
            ids = torch.tensor(tiny.tokenizer()(tiny.sentences(32, words=WORDS[number], length=10, seed=99)).input_ids)
            logits = mixture(torch.nn.functional.pad(ids, (1, 0), value=1), output_router_logits=True).router_logits
            routed = (torch.cat(logits).argmax(-1) == number).float().mean().item()
            assert routed > 0.85
            assert expert.routed == pytest.approx(routed, abs=0.1)

    def test_the_summary_the_card_and_the_page(self, llamas, tmp_path, out):
        file = tmp_path / "experts.yaml"
        file.write_text(yaml.safe_dump(json.loads(json.dumps(with_texts(llamas, experts_per_token=1), default=str))))
        assert "Dry run" in run("moe", file, "-o", out, "--dry-run").stdout
        assert not out.exists()
        assert "first choice" in run("moe", file, "-o", out).stdout
        assert file.read_text().replace(f"{llamas.base.parent}/", "") in (out / "README.md").read_text()
        roles = [entry["role"] for entry in tiny.read_json(out / "regraft.json")["inputs"]]
        assert roles == ["base", "model", "model", "recipe", "text", "text"]
        regraft.report(out, tmp_path / "page.html")
        assert "first choice" in (tmp_path / "page.html").read_text()

    def test_experts_that_cannot_be_told_apart_are_named(self, llamas, out):
        same = with_texts(llamas)
        same["experts"][1]["text"] = llamas.texts[0]
        assert said(regraft.moe(same, out).warnings, "seldom choose")


GOOD = """\
base_model: base
gate_mode: hidden
experts:
  - source_model: first
    positive_prompts: [w4]
  - source_model: second
    positive_prompts: [w5]
"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("hidden", "hiden", "line 2: .*Did you mean hidden"),
        ("gate_mode: hidden", "gate_mode: fitted", "line 4: .*`text`"),
        ("gate_mode: hidden", "experts_per_token: 3", "line 2: .*from 1 to the number of experts, 2"),
        ("gate_mode: hidden", "merge_method: linear", "regraft merge"),
        ("gate_mode: hidden", "architecture: deepseek", "deepseek.*Mixtral or Qwen MoE"),
        ("gate_mode: hidden", "architecture: mixtral\nshared_experts: [{source_model: base}]", "no shared expert"),
        ("base_model: base\n", "", "base_model is missing"),
        ("[w5]", "[w4]", "same prompts"),
        ("[w5]", "[yes]", "line 7: .*in quotes"),
        ("    positive_prompts: [w5]\n", "", "line 6: .*positive_prompts"),
        ("positive_prompts: [w5]", "positive_prompt: [w5]", "Did you mean positive_prompts"),
        ("source_model: second", "source_model: 7", "line 6: source_model must be a path"),
    ],
)
def test_mistakes_are_named(llamas, out, monkeypatch, tmp_path, old, new, message):
    monkeypatch.chdir(llamas.base.parent)
    (tmp_path / "experts.yaml").write_text(GOOD.replace(old, new))
    with pytest.raises(RegraftError, match=message):
        regraft.moe(tmp_path / "experts.yaml", out, dry_run=True)


@pytest.mark.parametrize(
    ("of_base", "of_expert", "message"),
    [
        ({"family": "gemma3"}, {"family": "gemma3"}, "is a gemma3_text, and transformers has no mixture"),
        ({"mlp_bias": True}, {"mlp_bias": True}, r"no place for .*mlp\.gate_proj\.bias"),
        ({}, {"intermediate_size": 24}, "other shapes"),
        ({}, {"num_hidden_layers": 3}, r"lacks tensors .*layers\.2"),
        (*[QWEN3 | WINDOW | {"max_window_layers": 1}] * 2, "sliding window"),
    ],
)
def test_models_that_do_not_fit_are_refused(of_base, of_expert, message, tmp_path, out):
    base, expert = tiny.save(tiny.build(**of_base), tmp_path / "a"), tiny.save(tiny.build(**of_expert), tmp_path / "b")
    with pytest.raises(RegraftError, match=message):
        regraft.moe(recipe(base, base, expert), out)
    assert not out.exists()


def test_merge_points_to_moe(tmp_path, out):
    (tmp_path / "experts.yaml").write_text(GOOD)
    with pytest.raises(RegraftError, match="regraft moe"):
        regraft.merge(tmp_path / "experts.yaml", out)
