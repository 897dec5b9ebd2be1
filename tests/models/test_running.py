"""A model that runs block by block gives what the whole one gives, and what stock transformers gives."""

import pytest
import torch

from regraft import RegraftError
from regraft.data.text import Passage, Turn
from regraft.models.running.distillation import TeacherTarget, distil, mean_loss
from regraft.models.running.examples import Batch, Example
from regraft.models.running.generation import answer
from regraft.models.running.kl import save_predictions, score
from regraft.models.running.model import open_running
from regraft.models.running.moments import input_moments
from regraft.tensors.derived import spill
from regraft.workspace import Workspace
from support import tiny

TEXT_FAMILIES = [name for name, family in tiny.FAMILIES.items() if "input_ids" in family.inputs and name != "clip"]
LINES = [line for length in (3, 9, 9, 14, 30) for line in tiny.sentences(2, words=range(4, 63), length=length)]
PASSAGES = [Passage.of(line) for line in LINES]


@pytest.fixture
def work():
    with Workspace("test", {}) as workspace:
        yield workspace


@pytest.fixture
def running(work, tmp_path, monkeypatch):
    monkeypatch.setattr(type(work.classes), "tokenizer", lambda *_: tiny.tokenizer())  # Qwen2 would rebuild it.

    def open_saved(model, *, whole=False, **options):
        folder = tiny.save(model, tmp_path / str(len(list(tmp_path.iterdir()))))
        checkpoint = work.load(work.open_model("model", folder))
        return open_running(work.runner, work.classes, [checkpoint], tokens=1000, whole=whole, **options)[0]

    return open_saved


def alone(model, example):
    with torch.no_grad():
        return model(**{name: torch.tensor([ids]) for name, ids in example.ids.items()}, **example.media)


def both_ways(model, batches):
    streamed = [prediction.rows.cpu() for prediction in model.predict(batches)]
    assert not model.is_whole
    assert model.hold()
    whole = list(model.predict(batches))
    assert all(map(torch.equal, streamed, (prediction.rows.cpu() for prediction in whole)))
    return whole


@pytest.mark.parametrize("family", TEXT_FAMILIES)
def test_streamed_equals_whole_and_stock_without_padding(family, running):
    stock = tiny.build(family)
    model = running(stock)
    batches = model.batches(PASSAGES, tokens=64)
    assert 1 < len(batches) < len(PASSAGES)
    for prediction in both_ways(model, batches):
        for index, example in enumerate(prediction.batch.examples):
            output = alone(stock, example)
            wanted = output.last_hidden_state.mean(1) if model.kind == "embedding" else output.logits.flatten(0, -2)
            torch.testing.assert_close(prediction.rows.cpu()[prediction.owners == index], wanted, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["vit", "resnet", "siglip-vision", "whisper", "wav2vec2", "llava", "clip"])
def test_images_and_sounds_stream_too(family, running):
    stock, inputs = tiny.build(family), dict(tiny.FAMILIES[family].inputs)
    wanted = tiny.outputs(stock, family)
    if family == "clip":
        inputs, wanted = tiny.PIXELS, stock.get_image_features(**tiny.PIXELS).pooler_output
    examples = [
        Example(
            {name: tensor[row].tolist() for name, tensor in inputs.items() if name.endswith("ids")},
            media={name: tensor[row : row + 1] for name, tensor in inputs.items() if not name.endswith("ids")},
        )
        for row in range(3)
    ]
    predictions = both_ways(running(stock), [Batch(tuple(examples[:2])), Batch(tuple(examples[2:]))])
    rows = torch.cat([prediction.rows.cpu() for prediction in predictions])
    torch.testing.assert_close(rows, wanted.flatten(0, -2), atol=2e-5, rtol=1e-4)


def test_one_block_is_in_memory_and_each_is_read_once(running, monkeypatch):
    model, reads = running(tiny.build(num_hidden_layers=4)), []
    read = model._weights.read
    monkeypatch.setattr(model._weights, "read", lambda names, *more: reads.extend(names) or read(names, *more))
    for stop in model.walk(model.batches(PASSAGES, tokens=32), before=model.linear_layers[:-1]):
        present = {name for name, tensor in model._module.named_parameters() if not tensor.isnan().any()}
        assert {model.block_of(name) or name for name in present} == {model.block_of(stop.name), "model.norm.weight"}
    assert len(reads) == len(set(reads)) == 4 * 9


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "t5", "bert", "mamba"])
def test_moments_are_those_of_the_real_tokens(family, running):
    stock, wanted = tiny.build(family), {}
    model = running(stock)

    def add(name, rows):
        rows = rows.flatten(0, -2)
        wanted[name] = wanted.get(name, 0) + rows.T @ rows

    for name in model.linear_layers:
        stock.get_submodule(name).register_forward_pre_hook(lambda _, args, name=name: add(f"{name}.weight", args[0]))
    for example in model.examples(PASSAGES):
        alone(stock, example)
    blocks = list(input_moments(model, model.batches(PASSAGES, tokens=64), model.linear_layers))
    assert len(blocks) == len(model.blocks) + 1
    totals = {name: moment.total.cpu() for block in blocks for name, moment in block.items()}
    torch.testing.assert_close(totals, wanted, atol=1e-3, rtol=1e-4)
    if family == "llama":
        assert len(set(blocks[0].values())) == 4


@pytest.mark.parametrize("family", ["mixtral", "gpt-oss"])
def test_each_expert_has_the_moments_of_its_own_tokens(family, running):
    stock, calls = tiny.build(family), []
    model, experts = running(stock), stock.model.layers[1].mlp.experts
    hook = experts.register_forward_pre_hook(lambda _, args: calls.append(args))
    for example in model.examples(PASSAGES):
        alone(stock, example)
    hook.remove()
    states, routes = (torch.cat([call[argument] for call in calls]) for argument in (0, 1))
    moments = list(input_moments(model, model.batches(PASSAGES), model.fused_experts))[1]
    first, second = (moments[f"model.layers.1.mlp.experts.{name}"] for name in ("gate_up_proj", "down_proj"))
    rows = states[routes.eq(2).any(1)]
    assert first.tokens[2] == len(rows) > 0
    torch.testing.assert_close(first.total[2].cpu(), rows.T @ rows, atol=1e-3, rtol=1e-4)
    with torch.no_grad():
        outputs = experts(rows, torch.full((len(rows), 1), 2), torch.ones(len(rows), 1))
        outputs -= experts.down_proj_bias[2] if experts.has_bias else 0
        down = experts.down_proj[2].T if experts.is_transposed else experts.down_proj[2]
        torch.testing.assert_close(down @ second.total[2].cpu() @ down.T, outputs.T @ outputs, atol=1e-7, rtol=1e-3)


@pytest.mark.parametrize("whole", [False, True])
def test_a_student_that_takes_each_weight_on_its_way_ends_as_its_teacher(whole, running, work):
    teacher = running(tiny.disturb(tiny.build(), "proj", "lm_head", size=0.05))
    student, batches = running(tiny.build(), whole=whole), teacher.batches(PASSAGES, tokens=64)
    reference = save_predictions(teacher.predict(batches), work.scratch)
    assert score(student, reference).mean_divergence > 0.01
    walk = student.walk(batches, before=student.linear_layers)
    for stop, taught in zip(walk, teacher.walk(batches, after=teacher.linear_layers[:-1]), strict=False):
        assert stop.name == taught.name
        weight = teacher.weight(f"{stop.name}.weight")
        torch.testing.assert_close(stop.calls[0].inputs() @ weight.T, taught.calls[0].outputs())
        student.replace({f"{stop.name}.weight": spill(work.scratch, weight)})
    student.replace({"lm_head.weight": teacher.view.tensors["lm_head.weight"]})
    assert score(student, reference, walk.predictions()).mean_divergence < 1e-7
    assert score(student, reference).mean_divergence < 1e-7
    student.load(student.view.checkpoint)
    assert score(student, reference).mean_divergence > 0.01


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5"])
def test_batched_answers_are_those_of_stock_transformers(family, running, work):
    stock = tiny.disturb(tiny.build(family), size=0.1)
    model, prompts = running(stock), [Passage((Turn("user", line),)) for line in LINES[::2]]
    answers = answer(model, prompts, longest=6)
    assert "reads it again for each token" in model.warnings[0]
    for prompt, answered in zip(prompts, answers, strict=True):
        ids = torch.tensor([model.encoder.prompt_ids(prompt)])
        wanted = stock.generate(ids, max_new_tokens=6, do_sample=False, eos_token_id=list(model.encoder.stop_ids))
        assert list(answered.generated) == wanted[0, 1 if family == "t5" else ids.shape[1] :].tolist()
    reference = save_predictions(model.predict(model.batches(answers)), work.scratch)
    assert score(model, reference).exact_share == 1
    assert score(running(tiny.build(family, seed=1)), reference).exact_share < 0.5


@pytest.mark.parametrize(("family", "part"), [("llama", "down_proj"), ("nomic-bert", "down_proj")])
def test_distillation_nears_the_teacher_on_other_text(family, part, running):
    teacher = running(tiny.plant(tiny.build(family), part, size=0.1))
    student = running(tiny.build(family), whole=True)
    batches = teacher.batches([Passage.of(line) for line in tiny.sentences(90)], tokens=60)
    held_out, *targets = map(TeacherTarget.of, teacher.predict(batches))
    start = {
        name: ((tiny.noise(4, 48) / 7).to(student.device), torch.zeros(32, 4, device=student.device))
        for name in student.linear_layers
        if part in name
    }
    steps = [[target] for target in targets]
    trained = distil(student, start, steps, [held_out], lambda _: 0.03, checks=2)
    assert mean_loss(student, trained, [held_out]) < 0.6 * mean_loss(student, {}, [held_out])
    assert distil(student, start, steps[:3], [held_out], lambda _: 100.0) is None


def test_a_model_that_does_not_fit_whole_streams(running, work):
    model = running(tiny.build())
    work.runner.budget.limit = work.runner.budget._libraries + work.runner.budget._kept + model.working_bytes
    assert not model.hold()
    with pytest.raises(RegraftError, match=r"whole needs .* Use a larger machine"):
        model.whole()
    assert len(list(model.predict(model.batches(PASSAGES)))) == 1
