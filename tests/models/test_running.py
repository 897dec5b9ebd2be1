"""A model that runs block by block gives what the whole one gives, and what stock transformers gives."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from regraft.data.conversations import Passage, Turn
from regraft.fitting.kl import save_predictions, scores_on
from regraft.fitting.side_by_side import SideBySide
from regraft.fitting.teachers import Teacher
from regraft.fitting.text import Split
from regraft.fitting.wiring import Wiring
from regraft.models.running import generation, memory
from regraft.models.running.examples import Batch, Example
from regraft.models.running.generation import answer
from regraft.models.running.memory import held, open_running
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


def score(model, reference):
    return scores_on(model, [reference])[0]


def hessians(work, model, modules):
    """By weight and expert, with every token counted once."""
    teacher, found = Teacher(work, model, None, 0), {}
    teacher.split = Split(model.examples(PASSAGES), [], [])
    for layers in SideBySide(model, [teacher], modules, work.scratch, runs_teachers=False):
        for layer in layers:
            rows = [(one.inputs, one.weights) for one in layer.tokens(False)]
            total = sum(inputs.T @ (weights[:, None] * inputs) for inputs, weights in rows)
            found |= {(name, layer.expert): (layer, total) for name in layer.names}
    return found, sum(len(example.ids["input_ids"]) for example in teacher.split.training)


def both_ways(model, batches):
    streamed = [prediction.rows.cpu() for prediction in model.predict(batches)]
    assert not model.weights.is_whole
    with held(model) as is_whole:
        whole = list(model.predict(batches))
    assert is_whole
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
    read = model.weights.read
    monkeypatch.setattr(model.weights, "read", lambda names: reads.extend(names) or read(names))
    for stop in model.walk(model.batches(PASSAGES, tokens=32), before=model.linear_layers[:-1]):
        present = {model.block_of(name) or name for name in model.weights._tensors}
        assert present == {model.block_of(stop.name), "model.norm.weight"}
    assert len(reads) == len(set(reads)) == 4 * 9


@pytest.mark.parametrize("family", ["llama", "gpt2", "t5", "mixtral", "gpt-oss", "mamba"])
def test_weights_that_stay_in_bf16_give_what_their_fp32_copies_give(family, running):
    stock = tiny.build(family).bfloat16()
    model = running(stock)
    stock = tiny.build(family).requires_grad_(False)
    for parameter in stock.parameters():
        parameter.copy_(parameter.bfloat16())
    (example,) = model.examples(PASSAGES[-1:])
    (prediction,) = model.predict([Batch((example,))])
    torch.testing.assert_close(prediction.rows.cpu(), alone(stock, example).logits[0], atol=2e-5, rtol=1e-4)
    assert model.weights.whole_bytes < 3.5 * sum(parameter.numel() for parameter in stock.parameters())


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "bert", "mamba"])
def test_a_layer_gets_the_rows_of_the_real_tokens(family, running, work):
    stock, wanted = tiny.build(family), {}
    model = running(stock)

    def add(name, rows):
        rows = rows.flatten(0, -2)
        wanted[name, None] = wanted.get((name, None), 0) + rows.T @ rows

    for name in model.linear_layers:
        stock.get_submodule(name).register_forward_pre_hook(lambda _, args, name=name: add(f"{name}.weight", args[0]))
    for example in model.examples(PASSAGES):
        alone(stock, example)
    found, tokens = hessians(work, model, model.linear_layers)
    torch.testing.assert_close(
        {key: tokens * total.cpu() for key, (_, total) in found.items()}, wanted, atol=1e-3, rtol=1e-4
    )
    if family == "llama":
        assert len({layer for layer, _ in found.values()}) == 2 * 4 + 1


@pytest.mark.parametrize("family", ["mixtral", "gpt-oss"])
def test_each_expert_gets_its_own_tokens_by_their_gates(family, running, work):
    stock, calls = tiny.build(family), []
    model, experts = running(stock), stock.model.layers[1].mlp.experts
    hook = experts.register_forward_pre_hook(lambda _, args: calls.append(args))
    for example in model.examples(PASSAGES):
        alone(stock, example)
    hook.remove()
    states, routes, gates = (torch.cat([call[argument] for call in calls]) for argument in range(3))
    found, tokens = hessians(work, model, list(model.weights.stacks))
    first, second = (
        tokens * found[f"model.layers.1.mlp.experts.{name}", 2][1].cpu() for name in ("gate_up_proj", "down_proj")
    )
    gate = (gates * routes.eq(2)).sum(1, keepdim=True)
    torch.testing.assert_close(first, (gate * states).T @ (gate * states), atol=1e-3, rtol=1e-4)
    with torch.no_grad():
        outputs = experts(states, torch.full((len(states), 1), 2), torch.ones(len(states), 1))
        outputs = gate * (outputs - (experts.down_proj_bias[2] if experts.has_bias else 0))
        down = experts.down_proj[2].T if experts.is_transposed else experts.down_proj[2]
        torch.testing.assert_close(down @ second @ down.T, outputs.T @ outputs, atol=1e-7, rtol=1e-3)


@pytest.mark.parametrize(
    ("family", "settings", "wanted"),
    [
        ("llama", {}, {"o_proj": 1, "down_proj": 1}),
        (
            "llama",
            {"class_name": "GraniteForCausalLM", "residual_multiplier": 0.25},
            {"o_proj": 0.25, "down_proj": 0.25},
        ),
        ("gemma3", {}, {}),
        ("falcon", {}, {}),
    ],
)
def test_the_layers_that_write_straight_to_the_residual_stream(family, settings, wanted, running):
    model = running(tiny.build(family, **settings))
    writers = Wiring.of(model, model.examples(PASSAGES)[-1], model.linear_layers).writers
    assert {name.rpartition(".")[2]: round(writer.gain, 3) for name, writer in writers.items()} == wanted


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
    for saved, prediction in zip(reference, walk.predictions(), strict=True):
        torch.testing.assert_close(prediction.rows, saved.read(student.device).rows)
    assert score(student, reference).mean_divergence < 1e-7
    student.load(student.view.checkpoint)
    assert score(student, reference).mean_divergence > 0.01


def test_an_abandoned_walk_may_be_collected_on_another_thread(running, monkeypatch):
    model, complaints = running(tiny.build()), []
    monkeypatch.setattr(sys, "unraisablehook", complaints.append)
    walks = [model.walk(model.batches(PASSAGES, tokens=32), before=model.linear_layers)]
    next(iter(walks[0]))
    with ThreadPoolExecutor(1) as other:
        other.submit(walks.clear).result()
    assert not complaints


@pytest.mark.parametrize(
    ("family", "settings", "is_packed"),
    [
        ("llama", {}, True),
        ("gpt2", {}, True),
        ("gemma3", {"sliding_window": 4}, True),
        ("gemma3", {"class_name": "Gemma2ForCausalLM", "sliding_window": 4, "attn_logit_softcapping": 0.05}, True),
        ("gpt-oss", {"sliding_window": 4}, True),
        ("t5", {}, False),
        ("mamba", {}, False),
    ],
)
def test_batched_answers_are_those_of_stock_transformers(family, settings, is_packed, running, work, monkeypatch):
    """Two run at a time, so that the others have to take their places."""
    monkeypatch.setattr(memory, "_MOST_SEQUENCES", 2)
    stock = tiny.disturb(tiny.build(family, **settings), size=0.1)
    model, prompts = running(stock), [Passage((Turn("user", line),), is_chat=True) for line in LINES[::2]]
    assert memory.decodes_packed(model) == is_packed or model.device != "cpu"
    answers = answer(model, prompts, work.scratch, longest=6)
    for prompt, answered in zip(prompts, answers, strict=True):
        ids = torch.tensor([model.encoder.prompt_ids(prompt)])
        wanted = stock.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=6,
            do_sample=False,
            eos_token_id=list(model.encoder.stop_ids),
        )
        assert list(answered.generated) == wanted[0, 1 if family == "t5" else ids.shape[1] :].tolist()
    reference = save_predictions(model.predict(model.batches(answers)), work.scratch)
    assert score(model, reference).is_exact.all()
    assert score(running(tiny.build(family, seed=1, **settings)), reference).is_exact.mean() < 0.5


def test_samples_follow_the_models_probabilities_by_either_way_of_generating(running, work, monkeypatch):
    monkeypatch.setattr(generation, "_FEWEST_SAMPLED", 0)
    stock = tiny.disturb(tiny.build(), "lm_head", size=0.3)
    model, prompts = running(stock), [Passage((Turn("user", "w5"),))] * 2000
    packed = answer(model, prompts, work.scratch, longest=2, seed=1)
    wanted = alone(stock, Example({"input_ids": [1, 5]})).logits[0, -1].softmax(-1)
    drawn = torch.tensor([passage.generated[0] for passage in packed]).bincount(minlength=64) / len(packed)
    assert (drawn - wanted).abs().sum() < 0.15
    monkeypatch.setattr(generation, "decodes_packed", lambda _: False)
    assert answer(model, prompts[:40], work.scratch, longest=2, seed=1) == packed[:40]


def test_a_model_that_does_not_fit_whole_streams(running, work):
    model = running(tiny.build())
    work.runner.budget.limit = work.runner.budget.taken + memory.Footprint(model).one_pass
    with held(model) as is_whole:
        assert (is_whole, len(list(model.predict(model.batches(PASSAGES))))) == (False, 1)
