"""`compare`'s figures against their formulas."""

import math

import pytest
import torch
import transformers as tf

import regraft
from regraft import RegraftError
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
        (result,) = regraft.compare(*pair, text=text).rows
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
            regraft.compare(*pair, text=tiny.write_rows(tmp_path / "c.jsonl", [{"messages": chat}] * 5))
            .rows[0]
            .predictions
            == 30  # Two answers of two tokens, and the token that ends each.
        )

    def test_a_passage_longer_than_the_window_is_all_scored(self, pair, tmp_path):
        file = tiny.write_rows(tmp_path / "long.jsonl", tiny.sentences(3, length=200))
        assert regraft.compare(*pair, text=file).rows[0].predictions == 600

    def test_an_encoder_decoder_against_the_formulas(self, tmp_path):
        models = [saved(tiny.build("t5", seed=seed), tmp_path / str(seed)) for seed in (0, 1)]
        sources, targets = tiny.sentences(6), tiny.sentences(6, seed=1)
        rows = [
            {"messages": [{"role": "user", "content": source}, {"role": "assistant", "content": target}]}
            for source, target in zip(sources, targets, strict=True)
        ]
        labels = torch.nn.functional.pad(ids_of(targets), (0, 1), value=tiny.tokenizer().eos_token_id)
        a, b = (log_probabilities(one, input_ids=ids_of(sources), labels=labels) for one in models)
        (result,) = regraft.compare(*models, text=tiny.write_rows(tmp_path / "pairs.jsonl", rows)).rows
        assert result.kl.value == pytest.approx(kl(a, b), rel=1e-3)
        assert regraft.compare(*models, max_tokens=300).rows[0].kl.value > 0

    def test_classifiers_by_label_name(self, text, tmp_path):
        model = tiny.disturb(tiny.build("bert-classifier", id2label={0: "no", 1: "yes"}), "classifier", size=0.5)
        first = saved(model, tmp_path / "first")
        for tensor in model.classifier.parameters():
            tensor.data = tensor.flip(0)
        flipped = saved(model, tmp_path / "flipped")
        ids = ids_of(tiny.sentences(40, words=NARROW))
        (result,) = regraft.compare(first, flipped, text=text).rows
        assert result.kl.value == pytest.approx(
            kl(*(log_probabilities(f, input_ids=ids) for f in (first, flipped))), rel=1e-3
        )
        assert result.bits_per_byte_a is None
        tiny.edit_json(flipped / "config.json", id2label={"0": "YES", "1": "NO"})
        assert regraft.compare(first, flipped).rows[0].kl.value < 1e-6

    def test_other_token_ids_give_bits_per_byte_only(self, pair, text, tmp_path):
        model = tiny.load(pair[0])
        for table in (model.model.embed_tokens, model.lm_head):
            table.weight.data[[4, 5]] = table.weight.data[[5, 4]]
        swapped = saved(model, tmp_path / "swapped")
        rules = tiny.read_json(swapped / "tokenizer.json")["model"]
        tiny.edit_json(swapped / "tokenizer.json", model=rules | {"vocab": rules["vocab"] | {"w4": 5, "w5": 4}})
        (result,) = regraft.compare(pair[0], swapped, text=text).rows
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


def test_a_chat_model_answers_through_its_template(pair):
    tiny.save(tiny.tokenizer(chat_template="{{ raise_exception('was asked') }}"), pair[0])
    assert tf.AutoTokenizer.from_pretrained(pair[0]).chat_template
    with pytest.raises(RegraftError, match="was asked"):
        regraft.compare(*pair)
