"""`compare`, `extract --text` and `extract --budget`."""

import codecs
import json
import math
import re

import pytest
import torch
import transformers as tf

import regraft
from regraft import RegraftError
from regraft.data.text import read_text
from support import tiny
from support.texts import TEMPLATE, ids_of, kl, saved

NARROW = range(4, 12)


@pytest.fixture
def pair(tmp_path):
    tuned = tiny.disturb(tiny.build(), "proj", size=0.03)
    return saved(tiny.build(), tmp_path / "base"), saved(tuned, tmp_path / "tuned")


@pytest.fixture
def text(tmp_path):
    return tiny.write_rows(tmp_path / "text.jsonl", tiny.sentences(40, words=NARROW))


def log_probabilities(folder, **inputs):
    with torch.no_grad():
        return tiny.load(folder)(**inputs).logits.log_softmax(-1)


class TestCompare:
    def test_a_causal_model_against_the_formulas(self, pair, text):
        lines = tiny.sentences(40, words=NARROW)
        ids = ids_of(lines)
        a, b = (log_probabilities(one, input_ids=torch.cat([torch.ones(40, 1).long(), ids[:, :-1]], 1)) for one in pair)
        result = regraft.compare(*pair, text=text)
        assert (result.passages, result.predictions) == (40, 800)
        assert result.kl.value == pytest.approx(kl(a, b), rel=1e-3)
        assert result.kl.low < result.kl.value < result.kl.high
        assert result.top1_agreement.value == pytest.approx(float(a.argmax(-1).eq(b.argmax(-1)).float().mean()))
        for found, side in ((result.bits_per_byte_a, a), (result.bits_per_byte_b, b)):
            bits = -float(side.gather(2, ids.unsqueeze(2)).sum()) / math.log(2)
            assert found.value == pytest.approx(bits / sum(map(len, lines)), rel=1e-4)
        assert result.worst[0].text == lines[max(range(40), key=lambda row: kl(a[row], b[row]))]

    def test_only_the_assistant_is_scored(self, pair, tmp_path):
        tiny.save(tiny.tokenizer(chat_template=TEMPLATE), pair[0])
        chat = [{"role": "user", "content": "w4 w5 w6"}, {"role": "assistant", "content": "w4 w5"}] * 2
        assert (
            regraft.compare(*pair, text=tiny.write_rows(tmp_path / "c.jsonl", [{"messages": chat}] * 5)).predictions
            == 20
        )

    def test_a_passage_longer_than_the_window_is_all_scored(self, pair, tmp_path):
        file = tiny.write_rows(tmp_path / "long.jsonl", tiny.sentences(3, length=200))
        assert regraft.compare(*pair, text=file).predictions == 600

    def test_an_encoder_decoder_against_the_formulas(self, tmp_path):
        models = [saved(tiny.build("t5", seed=seed), tmp_path / str(seed)) for seed in (0, 1)]
        sources, targets = tiny.sentences(6), tiny.sentences(6, seed=1)
        rows = [
            {"messages": [{"role": "user", "content": source}, {"role": "assistant", "content": target}]}
            for source, target in zip(sources, targets, strict=True)
        ]
        a, b = (log_probabilities(one, input_ids=ids_of(sources), labels=ids_of(targets)) for one in models)
        result = regraft.compare(*models, text=tiny.write_rows(tmp_path / "pairs.jsonl", rows))
        assert result.kl.value == pytest.approx(kl(a, b), rel=1e-3)
        assert regraft.compare(*models, max_tokens=300).kl.value > 0

    def test_classifiers_by_label_name(self, text, tmp_path):
        model = tiny.disturb(tiny.build("bert-classifier", id2label={0: "no", 1: "yes"}), "classifier", size=0.5)
        first = saved(model, tmp_path / "first")
        for tensor in model.classifier.parameters():
            tensor.data = tensor.flip(0)
        flipped = saved(model, tmp_path / "flipped")
        ids = ids_of(tiny.sentences(40, words=NARROW))
        result = regraft.compare(first, flipped, text=text)
        assert result.kl.value == pytest.approx(
            kl(*(log_probabilities(f, input_ids=ids) for f in (first, flipped))), rel=1e-3
        )
        assert result.bits_per_byte_a is None
        tiny.edit_json(flipped / "config.json", id2label={"0": "YES", "1": "NO"})
        assert regraft.compare(first, flipped).kl.value < 1e-6

    def test_other_token_ids_give_bits_per_byte_only(self, pair, text, tmp_path):
        model = tiny.load(pair[0])
        for table in (model.model.embed_tokens, model.lm_head):
            table.weight.data[[4, 5]] = table.weight.data[[5, 4]]
        swapped = saved(model, tmp_path / "swapped")
        rules = tiny.read_json(swapped / "tokenizer.json")["model"]
        tiny.edit_json(swapped / "tokenizer.json", model=rules | {"vocab": rules["vocab"] | {"w4": 5, "w5": 4}})
        result = regraft.compare(pair[0], swapped, text=text)
        assert (result.kl, result.top1_agreement) == (None, None)
        assert result.bits_per_byte_a.value == pytest.approx(result.bits_per_byte_b.value)
        with pytest.raises(RegraftError, match="different tokenizers"):
            regraft.compare(pair[0], swapped, text=text, max_kl=1)

    def test_self_written_text_follows_the_seed(self, pair):
        first, again, other = (regraft.compare(*pair, max_tokens=300, seed=seed) for seed in (0, 0, 1))
        assert first == again != other

    @pytest.mark.parametrize(("family", "message"), [("vit", "does not take text"), ("t5", "different kinds")])
    def test_models_that_do_not_compare(self, family, message, pair, text, tmp_path):
        with pytest.raises(RegraftError, match=message):
            regraft.compare(pair[0], saved(tiny.build(family), tmp_path / family), text=text)


class TestTextFiles:
    @pytest.mark.parametrize(
        ("name", "content", "message"),
        [
            ("a.txt", b"", "holds no text.* at least 256 tokens"),
            ("a.txt", b" \n\n", "holds no text"),
            ("a.txt", bytes(range(256)), "is binary.* at least 256 tokens"),
            ("a.txt", "w4 w5".encode("utf-16-le"), "not saved as UTF-8"),
            ("a.txt", b"w4 w5 w6", "too short: 3 tokens.* At least 256 tokens"),
            ("a.csv", b"text\nw4", "is a table"),
            ("a.jsonl", b'{"text": null}\n\n{"text": ', "Line 3 .* is not JSON"),
            ("a.json", b'[{"text": "w4"}]', "one object, with `text` or `messages`, on each line"),
            ("a.jsonl", b'{"query": "w4"}', "Line 1 .* it has query"),
            ("a.jsonl", b'{"messages": [{"from": "gpt", "value": "w4"}]}', "without a `role`"),
        ],
    )
    def test_unusable_text(self, name, content, message, pair, tmp_path, out):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(RegraftError, match=message):
            regraft.extract(*pair, out, text=tmp_path / name)
        assert not out.exists()

    @pytest.mark.parametrize(
        "line",
        ["Grüße, w4 w5", json.dumps({"text": "Grüße"}), '{"messages": [{"role": "assistant", "content": "w4"}]}'],
    )
    def test_a_file_as_windows_and_people_save_it(self, line, tmp_path):
        (tmp_path / "clean").write_text(f"{line}\n" * 30, encoding="utf-8")
        typed = re.sub(r'"(text|role|assistant)"', lambda key: key[0].title(), line)
        (tmp_path / "typed").write_bytes(codecs.BOM_UTF8 + f"\r\n{typed} \r\n".encode() * 30)
        assert read_text(tmp_path / "typed", 1).passages() == read_text(tmp_path / "clean", 1).passages()

    def test_prose_is_cut_without_losing_a_word(self, tmp_path):
        lines = tiny.sentences(5, length=900) + tiny.sentences(200, length=3)
        (tmp_path / "prose.txt").write_text("\n".join(lines))
        passages = [passage.scored for passage in read_text(tmp_path / "prose.txt", 1).passages()]
        assert " ".join(passages).split() == " ".join(lines).split()
        assert max(map(len, passages)) <= 1200


class TestExtractWithText:
    @pytest.mark.parametrize(("family", "part"), [("llama", "proj"), ("gpt2", ".h."), ("t5", "Attention")])
    def test_text_beats_the_plain_svd(self, family, part, text, tmp_path, out):
        base = saved(tiny.build(family), tmp_path / "base")
        tuned = saved(tiny.disturb(tiny.build(family), part, size=0.02), tmp_path / "tuned")
        unseen = tiny.write_rows(tmp_path / "unseen.jsonl", tiny.sentences(20, words=NARROW, seed=5))
        found = []
        for source in (None, text):
            result = regraft.extract(base, tuned, out, rank=6, text=source, overwrite=True)
            found.append(regraft.compare(tuned, f"{base}+{out}", text=unseen).kl.value)
        assert found[1] < 0.6 * found[0]
        assert result.comparison.passages == 10
        assert result.comparison.kl.value == pytest.approx(found[1], rel=0.4)
        assert tiny.read_json(out / "regraft.json")["result"]["comparison"]["kl"]["value"] == result.comparison.kl.value
        assert regraft.verify(out, [base, tuned, text]).ok

    def test_groups_of_layers_give_the_same_factors(self, pair, text, tmp_path, monkeypatch):
        regraft.extract(*pair, tmp_path / "together", rank=4, text=text)
        monkeypatch.setattr("regraft.lora.extraction.on_text.GROUP_BYTES", 10_000)
        regraft.extract(*pair, tmp_path / "in_groups", rank=4, text=text)
        tiny.assert_same_bits(tmp_path / "together", tmp_path / "in_groups")

    def test_a_lora_is_recovered_whole_whatever_the_text(self, base, tuned, text, out):
        tiny.save(tiny.tokenizer(), base)
        result = regraft.extract(base, tuned, out, text=text)
        assert (result.rank, result.worst_error < 1e-5, result.comparison.kl.value < 1e-6) == (2, True, True)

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


def test_a_chat_model_answers_through_its_template(pair):
    tiny.save(tiny.tokenizer(chat_template="{{ raise_exception('was asked') }}"), pair[0])
    assert tf.AutoTokenizer.from_pretrained(pair[0]).chat_template
    with pytest.raises(RegraftError, match="was asked"):
        regraft.compare(*pair)
