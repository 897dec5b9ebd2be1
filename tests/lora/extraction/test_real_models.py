"""Round trips on published models, judged by stock PEFT."""

import pytest
import soundfile
import torch
import transformers as tf
from PIL import Image

import regraft
from support import tiny
from support.texts import kl

pytestmark = pytest.mark.hub
TEXT = "The film was a quiet delight from start to finish, and nobody left before the end."


def logits(model, folder):
    ids = tf.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        return model(input_ids=ids, **{"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}).logits


@pytest.mark.parametrize(
    ("name", "targets", "task"),
    [
        ("distilbert/distilgpt2", ["c_attn", "c_proj"], "CAUSAL_LM"),
        ("google/flan-t5-small", ["q", "v", "wo"], "SEQ_2_SEQ_LM"),
        ("HuggingFaceTB/SmolLM2-135M", ["q_proj", "v_proj", "down_proj"], "CAUSAL_LM"),
    ],
)
def test_a_merged_lora_comes_back(name, targets, task, published, tmp_path):
    base = published(name)
    model = tiny.with_lora(tiny.load(base), target_modules=targets, r=8, lora_alpha=1).merge_and_unload()
    tuned = tiny.save(tf.AutoTokenizer.from_pretrained(base), tiny.save(model, tmp_path / "tuned"))
    expected = logits(model, base)
    assert (expected - logits(tiny.load(base), base)).abs().max() > 0.05

    result = regraft.extract(name, tuned, tmp_path / "adapter", strict=True)
    assert {module.rank for module in result.modules} == {8}
    assert (result.task_type, result.sides.changed, result.warnings) == (task, [], [])
    assert tiny.read_json(tmp_path / "adapter" / "adapter_config.json")["base_model_name_or_path"] == name
    assert (logits(tiny.in_peft(tiny.load(base), tmp_path / "adapter"), base) - expected).abs().max() < 1e-3

    regraft.apply(name, tmp_path / "adapter", tmp_path / "merged", dtype="float32")
    assert (logits(tiny.load(tmp_path / "merged"), base) - expected).abs().max() < 1e-3


def test_a_lora_that_was_merged_in_bf16(published, tmp_path):
    base = published("HuggingFaceTB/SmolLM2-135M")
    model = tiny.with_lora(tiny.load(base, dtype=torch.bfloat16), target_modules="all-linear", r=16, lora_alpha=4)
    result = regraft.extract(base, tiny.save(model.merge_and_unload(), tmp_path / "tuned"), tmp_path / "adapter")
    assert [(module.rank, module.within_rounding) for module in result.modules] == [(16, True)] * 210


def test_distilbert_to_its_sentiment_fine_tune(published, tmp_path):
    base = published("distilbert/distilbert-base-uncased")
    tuned = published("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    expected = logits(tiny.load(tuned), base)
    result = regraft.extract(base, tuned, tmp_path / "adapter", rank=768)
    assert (result.task_type, result.verdict) == ("SEQ_CLS", "a full fine-tune, with 4 new tensors")
    restored = tiny.in_peft(tf.AutoModelForSequenceClassification.from_pretrained(base), tmp_path / "adapter")
    assert (logits(restored, base) - expected).abs().max() < 1e-3

    regraft.extract(base, tuned, tmp_path / "adapter", overwrite=True)
    regraft.apply(base, tmp_path / "adapter", tmp_path / "merged")
    classify = tf.pipeline("text-classification", str(tmp_path / "merged"))
    assert [found["label"] for found in classify([TEXT, "A dull, lifeless mess."])] == ["POSITIVE", "NEGATIVE"]


def test_an_adapter_knows_smollm2_from_its_instruct_model(published, tmp_path):
    base, instruct = published("HuggingFaceTB/SmolLM2-135M"), published("HuggingFaceTB/SmolLM2-135M-Instruct")
    model = tiny.load(base)
    assert regraft.fingerprint(model) == regraft.fingerprint(base)
    resharded = tiny.save(model, tmp_path / "resharded", max_shard_size="200MB")
    adapter = tiny.save(tiny.with_lora(model, target_modules=["q_proj"]), tmp_path / "adapter")
    regraft.adapter_bind(base, adapter, tmp_path / "bound")
    assert regraft.adapter_check(resharded, tmp_path / "bound").ok
    assert len(regraft.adapter_check(instruct, tmp_path / "bound").differing) == 272
    with pytest.raises(regraft.RegraftError, match="another base"):
        regraft.apply(instruct, tmp_path / "bound", tmp_path / "merged")


def with_noise(folder, output, model_class):
    """The model, and a copy of it on disk in which the first layer has moved."""
    first, second = (model_class.from_pretrained(folder, dtype=torch.float32).eval() for _ in range(2))
    return first, tiny.disturb(second, "layers.0.", "layer.0.", size=0.01), tiny.save(second, output)


def test_vit_on_images(published, tmp_path):
    folder = published("google/vit-base-patch16-224")
    *models, other = with_noise(folder, tmp_path / "other", tf.ViTForImageClassification)
    (tmp_path / "images").mkdir()
    images = [Image.radial_gradient("L").convert("RGB"), Image.linear_gradient("L").resize((300, 200)).convert("RGB")]
    for number, image in enumerate(images):
        image.save(tmp_path / "images" / f"{number}.png")
    inputs = tf.ViTImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt")
    with torch.no_grad():
        expected = kl(*(model(**inputs).logits.log_softmax(-1) for model in models))
    assert expected > 1e-3
    assert regraft.compare(folder, other, images=tmp_path / "images").rows[0].kl.value == pytest.approx(
        expected, rel=1e-3
    )


def test_whisper_on_a_recording(published, tmp_path):
    folder = published("openai/whisper-tiny")
    *_, other = with_noise(folder, tmp_path / "other", tf.WhisperForConditionalGeneration)
    (tmp_path / "sounds").mkdir()
    soundfile.write(tmp_path / "sounds" / "tone.wav", (torch.arange(44_100) / 16).sin().numpy() / 4, 44_100)
    itself, moved = regraft.compare(folder, folder, other, audio=tmp_path / "sounds").rows
    assert (itself.kl.value, itself.answers) == (0, 1)
    assert moved.kl.value > 1e-4
