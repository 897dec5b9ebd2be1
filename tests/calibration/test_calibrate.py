"""`calibrate MODEL` on classifiers and language models, judged by stock transformers."""

import csv

import numpy as np
import pytest
import torch
import transformers as tf

import regraft
from regraft import Calibration, RegraftError
from support import tiny
from support.classifiers import LABELS, TEXTS, best, classifier, labelled, sampled, stock_logits
from support.cli import run
from support.temperatures import optimum


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return classifier(tmp_path_factory.mktemp("classifier"), hidden_dropout_prob=0.5)


@pytest.fixture(scope="module")
def labels(model):
    return sampled(stock_logits(model))


@pytest.fixture
def data(tmp_path, labels):
    return labelled(tmp_path / "data.jsonl", labels)


class TestClassifiers:
    @pytest.mark.parametrize(
        ("family", "class_name", "head"),
        [
            ("bert", "BertForSequenceClassification", ["classifier.weight", "classifier.bias"]),
            ("bert", "RobertaForSequenceClassification", ["classifier.out_proj.weight", "classifier.out_proj.bias"]),
            ("gpt2", "GPT2ForSequenceClassification", ["score.weight"]),
            ("llama", "LlamaForSequenceClassification", ["score.weight"]),
        ],
    )
    def test_stock_transformers_gives_the_logits_over_t(self, family, class_name, head, tmp_path, out):
        folder = classifier(tmp_path / "model", family, class_name=class_name)
        original = stock_logits(folder)
        data = labelled(tmp_path / "data.jsonl", sampled(original))
        result = regraft.calibrate(folder, out, data=data)
        assert result.temperature == pytest.approx(best(original.numpy(), sampled(original)), rel=1e-4)
        torch.testing.assert_close(stock_logits(out), original / result.temperature, atol=1e-5, rtol=1e-5)
        account = tiny.read_json(out / "regraft.json")["account"]
        assert sorted(entry["tensor"] for entry in account if entry["action"] != "copied") == sorted(head)
        assert len(account) == len(tiny.tensors_in(out))
        assert regraft.verify(out, [folder, data]).faults == []

    def test_dropout_changes_nothing_and_a_second_fit_finds_nothing(self, model, data, tmp_path):
        first = regraft.calibrate(model, tmp_path / "a", data=data)
        assert regraft.calibrate(model, tmp_path / "b", data=data, workers=1).temperature == first.temperature
        tiny.assert_same_bits(tmp_path / "a", tmp_path / "b")
        assert regraft.calibrate(tmp_path / "a", tmp_path / "c", data=data).temperature == pytest.approx(1, abs=1e-4)

    def test_the_saved_file_does_not_divide_twice(self, model, labels, tmp_path, out):
        rows = [
            {"text": text, "label": label, "words": len(text.split())}
            for text, label in zip(TEXTS, labels, strict=True)
        ]
        result = regraft.calibrate(
            model, out, data=tiny.write_rows(tmp_path / "d.jsonl", rows), by="words", min_count=9
        )
        saved, before, after = Calibration.load(out), stock_logits(model), stock_logits(out)
        assert saved.probabilities(after) == pytest.approx(after.softmax(-1).numpy())
        expected = (before / result.calibration.buckets["5"]).softmax(-1).numpy()
        assert saved.probabilities(after, bucket=5) == pytest.approx(expected, abs=1e-5)

    def test_spreadsheets_with_names_pairs_and_other_columns(self, model, tmp_path, out):
        pairs = list(zip(TEXTS, reversed(TEXTS), strict=True))
        logits = stock_logits(model, pairs)
        rows = [(*pair, f"{LABELS[label].upper()} ") for pair, label in zip(pairs, sampled(logits), strict=True)]
        for name, part in (("a.csv", rows[:25]), ("b.csv", rows[25:])):
            with (tmp_path / name).open("w", encoding="utf-8-sig", newline="") as file:
                csv.writer(file, delimiter=";").writerows([["Ratings"], ["First half", "Second", "Verdict"], *part])
        files = ["--data", tmp_path / "a.csv", "--data", tmp_path / "b.csv"]
        flags = ["--text-column", "first half", "--text-pair-column", "second", "--label-column", "verdict"]
        assert "folded into classifier.weight" in run("calibrate", model, *files, *flags, "-o", out).stdout
        assert Calibration.load(out).temperature == pytest.approx(best(logits.numpy(), sampled(logits)), rel=1e-4)

    @pytest.mark.parametrize("names", [["match"], LABELS])
    def test_sigmoid_heads(self, names, tmp_path, out):
        kind = {"problem_type": "multi_label_classification"} if len(names) > 1 else {}
        logits = stock_logits(folder := classifier(tmp_path / "model", labels=names, **kind))
        truth = torch.bernoulli((logits / 2).sigmoid(), generator=torch.Generator().manual_seed(0))
        labels = [np.array(names)[row.bool().numpy()].tolist() if kind else row.item() for row in truth]
        result = regraft.calibrate(folder, out, data=labelled(tmp_path / "data.jsonl", labels))
        expected = optimum(lambda t: torch.nn.functional.binary_cross_entropy_with_logits(logits / t, truth).item())
        assert (result.calibration.link, result.temperature) == ("sigmoid", pytest.approx(expected, rel=1e-4))

    def test_a_bf16_head_stays_bf16_and_its_rounding_is_reported(self, data, tmp_path, out):
        result = regraft.calibrate(classifier(tmp_path / "model", dtype=torch.bfloat16), out, data=data)
        assert {tensor.dtype for tensor in tiny.tensors_in(out).values()} == {torch.bfloat16}
        assert 1e-5 < result.head_error < 1e-2

    def test_an_adapter_on_top(self, model, data, tmp_path, out):
        tuned = tiny.with_lora(tiny.load(model), target_modules=["query"], task_type="SEQ_CLS")
        result = regraft.calibrate(f"{model}+{tiny.save(tuned, tmp_path / 'lora')}", out, data=data)
        expected = tiny.outputs(tuned, "bert") / result.temperature
        torch.testing.assert_close(tiny.outputs(tiny.load(out), "bert"), expected, atol=1e-4, rtol=1e-4)

    def test_a_head_that_is_not_linear_is_refused(self, model, data, out, monkeypatch):
        forward = tf.BertForSequenceClassification.forward

        def squashed(self, input_ids=None, inputs_embeds=None, **inputs):
            return tf.modeling_outputs.SequenceClassifierOutput(logits=9 * forward(self, input_ids).logits.tanh())

        monkeypatch.setattr(tf.BertForSequenceClassification, "forward", squashed)
        with pytest.raises(RegraftError, match="cannot be folded"):
            regraft.calibrate(model, out, data=data)
        assert not out.exists()

    def test_rows_that_cannot_be_encoded_are_counted(self, model, labels, tmp_path, out):
        texts = [" ", None, "w4 \ud800", "w5 " * 99, *TEXTS[4:]]
        result = regraft.calibrate(model, out, data=labelled(tmp_path / "data.jsonl", labels, texts))
        assert (result.rows, result.questions, result.skipped, result.truncated) == (60, 58, 2, 1)
        assert "2 questions with no text (Line 1 of" in result.warnings[0]

    def test_labels_that_are_numbers(self, tmp_path, out):
        logits = stock_logits(folder := classifier(tmp_path / "model", labels=["1", "2", "3"]))
        indexes = sampled(logits)
        for labels in (indexes, [index + 1 for index in indexes]):
            result = regraft.calibrate(folder, out, data=labelled(tmp_path / "d.jsonl", labels), overwrite=True)
            assert result.temperature == pytest.approx(best(logits.numpy(), indexes), rel=1e-4)
        (tmp_path / "d.csv").write_text("text,label\nw4,1\nw5,2\n")
        with pytest.raises(RegraftError, match=r"Line 2 .* name of one option and the index of another"):
            regraft.calibrate(folder, out, data=tmp_path / "d.csv", overwrite=True)

    def test_what_is_refused(self, model, data, tmp_path, out):
        unknown = labelled(tmp_path / "unknown.jsonl", ["good", "Great"], TEXTS[:2])
        for folder, options, message in (
            (model, {"data": unknown}, "Line 2 of .* unknown label 'Great'; it must be one of 'Bad', 'Fair', 'Good'"),
            (model, {"data": data, "text_column": "sentence"}, "no `sentence`; it has text, label"),
            (model, {"data": [data, data]}, "twice"),
            (model, {"data": data, "memory": "100MB"}, "Run it with --memory"),
            (model, {}, "--data is needed"),
            (model, {"data": labelled(tmp_path / "blank.jsonl", [0, 1], ["", ""])}, "No row can be encoded"),
            (classifier(tmp_path / "stars", labels=["x"], problem_type="regression"), {"data": data}, "regression"),
            (tiny.save(tiny.build("t5"), tmp_path / "t5"), {"data": data}, "not a text classifier"),
        ):
            with pytest.raises(RegraftError, match=message):
                regraft.calibrate(folder, out, **options)
        assert regraft.calibrate(model, out, data=data, dry_run=True).rows == 60
        assert not out.exists()


class TestMultipleChoice:
    @pytest.mark.parametrize("family", ["llama", "gpt2"])
    def test_options_are_scored_by_likelihood(self, family, tmp_path, out):
        live = tiny.build(family, initializer_range=0.2)
        folder, tokenizer = tiny.save(tiny.tokenizer(), tiny.save(live, tmp_path / "model")), tiny.tokenizer()

        @torch.no_grad()
        def likelihood(prompt, choice):
            ids, length = torch.tensor([tokenizer(f"{prompt} {choice}").input_ids]), len(choice.split())
            return (
                -length * live(ids, labels=ids.masked_fill(torch.arange(ids.numel()) < ids.numel() - length, -100)).loss
            )

        rows, logits = [], []
        for at, prompt in enumerate(TEXTS[::2]):
            choices = [f"w{4 + at}", f"w{5 + at}", *tiny.sentences(at % 2, length=2, seed=at)]
            logits.append([likelihood(prompt, choice).item() for choice in choices])
            rows.append(
                {"prompt": prompt, "choices": choices, "label": int(np.argsort(logits[-1])[-1 - (at % 5 == 0)])}
            )
        expected = best(logits, [row["label"] for row in rows])
        rows[0]["label"] = rows[0]["choices"][rows[0]["label"]]
        result = regraft.calibrate(folder, out, data=tiny.write_rows(tmp_path / "data.jsonl", rows), min_count=15)
        assert Calibration.load(out).temperature == result.temperature == pytest.approx(expected, rel=1e-4)
        assert list(result.calibration.buckets) == ["2", "3-5"]
        tiny.assert_same_bits(out, folder)

    def test_long_and_broken_rows(self, base, tmp_path, out):
        tiny.save(tiny.tokenizer(), base)
        rows = [
            {"prompt": "w4 " * 99, "choices": ["w5", "w6 w7"], "label": 0},
            {"prompt": "", "choices": ["w5", "w6"], "label": 1},
            {"prompt": "w4", "choices": ["w5", "w6 " * 99], "label": 0},
        ]
        result = regraft.calibrate(base, out, data=tiny.write_rows(tmp_path / "data.jsonl", rows))
        assert (result.questions, result.truncated, result.skipped) == (2, 1, 1)
        (tmp_path / "data.csv").write_text("prompt,choices,label\nw4,\"['w5', 'w6']\",w6\nw4,w5,0\n")
        with pytest.raises(RegraftError, match=r"^Line 3 of .* two or more"):
            regraft.calibrate(base, out, data=tmp_path / "data.csv", overwrite=True)


@pytest.mark.hub
def test_distilbert_in_a_stock_pipeline(published, tmp_path, out):
    folder = published("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    reviews = {
        "A quiet delight from start to finish.": "positive",
        "Two hours that I will never get back.": "negative",
        "Wonderful, if you enjoy being bored.": "negative",
        "I could not find a single thing to hate.": "positive",
        "A masterpiece, said no one.": "negative",
        "Brilliant, truly brilliant, as a cure for insomnia.": "negative",
        "The cast is superb.": "positive",
        "Dull, loud and far too long.": "negative",
        "The plot is a mess.": "negative",
        "Warm and funny.": "positive",
    }
    result = regraft.calibrate(folder, out, data=labelled(tmp_path / "data.jsonl", reviews.values(), reviews))
    expected = stock_logits(folder, reviews) / result.temperature
    assert 1.5 < result.temperature < 20
    torch.testing.assert_close(stock_logits(out, reviews), expected, atol=1e-5, rtol=1e-5)
    scores = [answer["score"] for answer in tf.pipeline("text-classification", str(out), device="cpu")(list(reviews))]
    assert scores == pytest.approx(expected.softmax(-1).amax(-1).tolist(), abs=1e-5)
