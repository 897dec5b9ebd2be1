"""`compare` on several models and texts, on every kind of model, and on what the user trained."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import torch
import transformers as tf
from PIL import Image
from safetensors.torch import save_file
from scipy.special import rel_entr
from typer.testing import CliRunner

import regraft
from regraft import RegraftError
from regraft.cli import app
from support import deciding, tiny
from support.texts import TEMPLATE, ids_of, kl, saved

LINES = [line for length in (5, 8, 13) for line in tiny.sentences(8, length=length, seed=length)]


@pytest.fixture
def text(tmp_path):
    return tiny.write_rows(tmp_path / "text.jsonl", LINES)


def pair_of(family, tmp_path, *parts, size=0.05, **settings):
    first, second = tiny.build(family, **settings), tiny.disturb(tiny.build(family, **settings), *parts, size=size)
    return saved(first, tmp_path / "a"), saved(second, tmp_path / "b")


def mean_kl(pair, inputs, rows=lambda logits, _: logits):
    """By stock transformers, one input at a time."""
    models = [tiny.load(folder) for folder in pair]
    with torch.no_grad():
        sides = [[rows(model(**one).logits, one).flatten(0, -2) for one in inputs] for model in models]
    return kl(*(torch.cat(side).log_softmax(-1) for side in sides))


class TestSeveral:
    def test_each_model_on_each_text_is_what_the_two_alone_give(self, text, tmp_path):
        a, b = pair_of("llama", tmp_path)
        c = saved(tiny.disturb(tiny.build(), size=0.001), tmp_path / "c")
        other = tiny.write_rows(tmp_path / "other.jsonl", tiny.sentences(9, seed=4))
        result = regraft.compare(a, b, c, text=[text, other], max_kl=1e-3)
        assert [(row.model, row.text, row.ok) for row in result.rows] == [
            (str(model), str(file), model == c) for file in (text, other) for model in (b, c)
        ]
        assert result.rows[3].kl == regraft.compare(a, c, text=other).rows[0].kl
        assert not result.ok
        words = ["compare", a, b, c, "--text", text, "--text", other, "--max-kl", "1e-3", "--html", tmp_path / "p.html"]
        shown = CliRunner().invoke(app, list(map(str, words)))
        assert shown.exit_code == 1
        assert f"above --max-kl 0.001 for {b} on {text}, {b} on {other}." in shown.output
        assert "Where the hidden states part" in (tmp_path / "p.html").read_text()

    def test_exact_answers_are_those_that_greedy_decoding_gives(self, tmp_path):
        a, b = pair_of("llama", tmp_path, size=0.002)
        tiny.save(tiny.tokenizer(chat_template=TEMPLATE), a)
        prompts = tiny.sentences(20, length=50)
        (result,) = regraft.compare(
            a, b, text=tiny.write_rows(tmp_path / "p.jsonl", [{"prompt": one} for one in prompts])
        ).rows
        ids = torch.cat([torch.ones(20, 1).long(), ids_of(prompts), torch.tensor([[2, 1]] * 20)], 1)[:, -48:]
        first, second = (tiny.load(one).generate(ids, max_new_tokens=16, do_sample=False) for one in (a, b))
        same = float(first.eq(second).all(1).float().mean())
        assert 0 < same < result.top1_agreement.value
        assert (result.answers, result.exact_answers_a.value) == (20, 1)
        assert result.exact_answers_b.value == pytest.approx(same)

    def test_an_answer_is_only_reproduced_if_the_model_then_stops(self, tmp_path):
        model = tiny.build()
        for layer in model.model.layers:
            layer.self_attn.o_proj.weight.data.zero_()
            layer.mlp.down_proj.weight.data.zero_()
        folders = []
        for name, after in (("stops", 2), ("rambles", 11)):
            model.lm_head.weight.data.zero_()
            model.lm_head.weight.data[[10, after]] = model.model.embed_tokens.weight.data[[1, 10]]
            folders.append(saved(model, tmp_path / name, chat_template=TEMPLATE))
        rows = [{"prompt": line, "completion": "w10"} for line in LINES]
        (result,) = regraft.compare(*folders, text=tiny.write_rows(tmp_path / "rows.jsonl", rows)).rows
        assert (result.top1_agreement.value, result.exact_answers_a.value, result.exact_answers_b.value) == (0.5, 1, 0)
        assert len(result.worst) == 1

    def test_the_layers_show_where_the_models_part(self, text, tmp_path):
        pair = pair_of("llama", tmp_path, "layers.2.mlp", num_hidden_layers=4)
        errors = [layer.error for layer in regraft.compare(*pair, text=text).rows[0].layers]
        ids = [torch.cat([torch.ones(1, 1).long(), ids_of([line])[:, :-1]], 1) for line in LINES]
        with torch.no_grad():
            first, second = (
                torch.cat([model(one, output_hidden_states=True).hidden_states[3][0] for one in ids])
                for model in map(tiny.load, pair)
            )
        assert errors[:2] == [0, 0]
        assert errors[2] == pytest.approx(float(((second - first).norm(dim=1) / first.norm(dim=1)).mean()), rel=1e-4)

    def test_an_adapter_runs_unrounded(self, text, tmp_path):
        base = saved(tiny.build().bfloat16(), tmp_path / "base")
        wrapped = tiny.with_lora(tiny.load(base), target_modules="all-linear", lora_alpha=0.05)
        adapter = tiny.save(wrapped, tmp_path / "adapter")
        regraft.apply(base, adapter, tmp_path / "narrow", dtype="bf16")
        wide = saved(wrapped.merge_and_unload(), tmp_path / "wide")
        rounded, exact = regraft.compare(f"{base}+{adapter}", tmp_path / "narrow", wide, text=text).rows
        assert exact.layers[-1].error < 1e-6 < 1e-4 < rounded.layers[-1].error


class TestKinds:
    def test_a_masked_model_is_asked_for_hidden_tokens(self, tmp_path):
        pair = pair_of("bert", tmp_path)
        tiny.save(tiny.tokenizer(mask_token="w63"), pair[0])
        file = tiny.write_rows(tmp_path / "same.jsonl", [f"w{word}" for word in range(4, 44)])
        (result,) = regraft.compare(*pair, text=file).rows
        assert (result.kind, result.predictions) == ("masked", 40)
        assert result.kl.value == pytest.approx(mean_kl(pair, [{"input_ids": torch.tensor([[63]])}]), rel=1e-3)

    def test_token_classifiers_by_label_name(self, text, tmp_path):
        labels = {"class_name": "BertForTokenClassification", "id2label": {0: "O", 1: "PER", 2: "LOC"}}
        pair = pair_of("bert", tmp_path, **labels)
        wanted = mean_kl(pair, [{"input_ids": ids_of([line])} for line in LINES])
        tiny.edit_tensors(pair[1], lambda all: all | {k: v.flip(0) for k, v in all.items() if "classifier" in k})
        tiny.edit_json(pair[1] / "config.json", id2label={"0": "LOC", "1": "PER", "2": "O"})
        assert regraft.compare(*pair, text=text).rows[0].kl.value == pytest.approx(wanted, rel=1e-3)

    def test_question_answering(self, text, tmp_path):
        pair = pair_of("bert", tmp_path, class_name="BertForQuestionAnswering")
        with torch.no_grad():
            ends = [
                [torch.cat(tiny.load(one)(ids_of([line]))[:2]).log_softmax(-1) for one in pair] for line in LINES[::4]
            ]
        file = tiny.write_rows(text, LINES[::4])
        assert regraft.compare(*pair, text=file).rows[0].kl.value == pytest.approx(
            np.mean([kl(*two) for two in ends]), rel=1e-3
        )

    def test_embeddings_go_through_the_models_own_modules(self, text, tmp_path):
        pair, dense = pair_of("bert", tmp_path, class_name="BertModel"), tiny.noise(2, 8, 64) / 8
        kinds = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense", "3_Normalize": "Normalize"}
        files = {
            "modules.json": [
                {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()
            ],
            "1_Pooling/config.json": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": True},
            "2_Dense/config.json": {"activation_function": "torch.nn.modules.activation.Tanh", "bias": False},
            "config_sentence_transformers.json": {"prompts": {"topic": "w7 w8 "}, "default_prompt_name": "topic"},
        }
        sides = []
        for folder, weight in zip(pair, (dense[0], dense[0] + dense[1] / 3), strict=True):
            for name, content in files.items():
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).write_text(json.dumps(content))
            save_file({"linear.weight": weight}, folder / "2_Dense/model.safetensors")
            model = tiny.load(folder)
            states = [model(ids_of([f"w7 w8 {line}"])).last_hidden_state[0].detach() for line in LINES]
            pooled = torch.stack([torch.cat([one[0], one.mean(0)]) for one in states])
            sides.append(torch.nn.functional.normalize((pooled @ weight.T).tanh()))
        (result,) = regraft.compare(*pair, text=text, min_cosine=0.999).rows
        assert result.cosine.value == pytest.approx(float((sides[0] * sides[1]).sum(1).mean()), abs=1e-5)
        nearest = [(side @ side.T).argsort(descending=True)[:, 1:7].tolist() for side in sides]
        shared = np.mean([len({*a} & {*b}) / 6 for a, b in zip(*nearest, strict=True)])
        assert (result.neighbour_agreement.value, result.ok, result.kl) == (pytest.approx(shared), False, None)
        assert regraft.compare(pair[0], pair[0], text=text, min_cosine=0.999).ok
        with pytest.raises(RegraftError, match="Use --min-cosine"):
            regraft.compare(*pair, text=text, max_kl=1)
        tiny.write_rows(pair[1] / "modules.json", [{}])
        with pytest.raises(RegraftError, match="not a list of modules"):
            regraft.compare(*pair, text=text)

    def test_decision_models_at_their_own_temperatures(self, tmp_path):
        pair = [
            deciding.decision_model(tmp_path / "a"),
            deciding.decision_model(tmp_path / "b", drift=1, temperature=[1, 1, 1]),
        ]
        rows = [{"state": deciding.STATES[0], "questions": deciding.QUESTIONS}]
        (result,) = regraft.compare(*pair, text=tiny.write_rows(tmp_path / "asked.jsonl", rows)).rows
        first, second = (deciding.laya_answers(shutil.copytree(one, f"{one}-copy")) for one in pair)
        wanted = [rel_entr(*map(deciding.probabilities, (first[name], second[name]))).sum() for name in first]
        assert (result.passages, result.kl.value) == (3, pytest.approx(np.mean(wanted), rel=0.02))
        with pytest.raises(RegraftError, match="`state` and `questions`"):
            regraft.compare(*pair)


class TestMedia:
    @pytest.fixture
    def images(self, tmp_path):
        (folder := tmp_path / "images" / "cats").mkdir(parents=True)
        for index, mode in enumerate(("RGB", "L", "RGBA")):
            pixels = np.random.default_rng(index).integers(256, size=(20 + index, 24, 3), dtype=np.uint8)
            Image.fromarray(pixels).convert(mode).save(folder / f"{index}.PNG")
        (folder / "._0.PNG").write_bytes(b"\0")
        return folder.parent

    @pytest.fixture
    def sounds(self, tmp_path):
        (folder := tmp_path / "sounds").mkdir()
        for index in range(3):
            soundfile.write(folder / f"{index}.wav", tiny.noise(400 + 100 * index).numpy() / 5, 16_000)
        return folder

    @pytest.mark.parametrize("family", ["vit", "resnet"])
    def test_image_classifiers(self, family, images, tmp_path):
        pair = pair_of(family, tmp_path)
        tiny.save(tf.ViTImageProcessorPil(size={"height": 16, "width": 16}), pair[0])
        processor = tf.AutoImageProcessor.from_pretrained(pair[0])  # With torchvision, it resizes otherwise.
        inputs = [processor(Image.open(file).convert("RGB"), return_tensors="pt") for file in images.glob("*/?.PNG")]
        (result,) = regraft.compare(*pair, images=images).rows
        assert (result.passages, result.kl.value) == (3, pytest.approx(mean_kl(pair, inputs), rel=1e-3))
        assert result.layers
        with pytest.raises(RegraftError, match="--images DIR"):
            regraft.compare(*pair)
        (images / "cut.png").write_bytes(b"\x89PNG")
        with pytest.raises(RegraftError, match=r"cut\.png in .* cannot be read as an image"):
            regraft.compare(*pair, images=images)

    def test_clip_on_images_and_on_text(self, images, text, tmp_path):
        pair = pair_of("clip", tmp_path, "visual_projection")
        tiny.save(tf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16), pair[0])
        for folder in pair:
            tiny.save(tiny.tokenizer(), folder)
        on_text, on_images = regraft.compare(*pair, text=text, images=images).rows
        assert on_images.cosine.value < 0.99 < 0.99999 < on_text.cosine.value

    def test_a_language_model_describes_each_image(self, images, tmp_path):
        pair = pair_of("llava", tmp_path, "vision_tower", size=0.2)
        processor = tf.LlavaProcessor(
            tf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16),
            tiny.tokenizer(extra_special_tokens={"image_token": "w63"}),
            patch_size=8,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
        )
        processor.tokenizer.backend_tokenizer.no_padding()
        for folder in pair:
            tiny.save(processor, folder)
            tiny.edit_json(folder / "generation_config.json", suppress_tokens=[63])
        (result,) = regraft.compare(*pair, images=images).rows
        assert (result.answers, result.kl.value > 0) == (3, True)
        assert regraft.compare(pair[0], pair[0], images=images).rows[0].kl.value == 0

    def test_speech_frames(self, sounds, tmp_path):
        pair = [
            tiny.save(model, tmp_path / str(at))
            for at, model in enumerate(tiny.build("wav2vec2", seed=s) for s in (0, 1))
        ]
        extractor = tf.Wav2Vec2FeatureExtractor()
        tiny.save(extractor, pair[0])
        clips = (soundfile.read(file, dtype="float32")[0] for file in sounds.iterdir())
        inputs = [extractor(clip, sampling_rate=16_000, return_tensors="pt") for clip in clips]
        assert regraft.compare(*pair, audio=sounds).rows[0].kl.value == pytest.approx(mean_kl(pair, inputs), rel=1e-3)
        with pytest.raises(RegraftError, match="holds no images"):
            regraft.compare(*pair, images=sounds)
