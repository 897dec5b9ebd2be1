"""How far models' predictions are from a reference's, on some inputs, as figures with intervals."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from torch.nn import functional

from regraft import wording
from regraft.adapters.bitsandbytes import trained_base_as
from regraft.adapters.merge import apply_adapter
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.decision import is_decision_model
from regraft.checks.results import CompareResult, Comparison, ComparisonRow, Estimate, LayerDivergence, WorstPassage
from regraft.data.media import MediaFolder
from regraft.data.questions import QuestionFile
from regraft.data.text import Passage, TextFile
from regraft.engine import progress
from regraft.errors import RegraftError
from regraft.inputs import Model
from regraft.models.running import media
from regraft.models.running.decision import load_decision
from regraft.models.running.examples import WAVE_TOKENS, Batch, Example, batched, waves
from regraft.models.running.generation import sample_text
from regraft.models.running.kl import Scores
from regraft.models.running.model import RunningModel, open_running
from regraft.models.running.walk import Prediction, Stop
from regraft.options import SELF
from regraft.workspace import Workspace

Source = TextFile | MediaFolder | QuestionFile | None
"""None stands for text that the reference generates."""

_Item = TypeVar("_Item")
_UNITS: dict[type, str] = {MediaFolder: "file", QuestionFile: "question"}
_RESAMPLES = 2000
_WORST_SHOWN = 5
_NEIGHBOURS = 10
_ROWS_AT_ONCE = 256
_FEWEST_LETTERS = 3  # For each token.
_TOKENS_FOR_A_FILE = 125  # What an image or a sound counts as under --max-tokens.


@dataclass(frozen=True)
class CompareOptions:
    max_tokens: int
    least_tokens: int
    max_kl: float | None
    min_cosine: float | None


@dataclass(eq=False)
class _Measurements:
    """What has been summed for one model on one source."""

    scores: Scores
    nbytes: list[int] | None = None
    """For a model that predicts text, the size of what is scored in each passage."""
    has_divergence: bool = True
    embeddings: dict[int, Tensor] = field(default_factory=dict)
    layers: dict[str, tuple[float, int]] = field(default_factory=dict)
    """For each block, the sum of its tokens' relative errors, and their number."""


@dataclass(frozen=True, eq=False)
class _Entrant:
    """A model and its batches. Those that can be compared row by row are in the reference's order."""

    model: RunningModel
    batches: list[Batch]
    sums: _Measurements
    is_paired: bool = True
    label_order: list[int] | None = None


def compare_models(
    work: Workspace, models: Sequence[Model], sources: Sequence[Source], options: CompareOptions
) -> CompareResult:
    checkpoints = [as_trained(work, model) for model in models]
    compare = _compare_decisions if any(map(is_decision_model, checkpoints)) else _compare_running
    rows = [
        ComparisonRow(
            **dict(comparison.model_copy(update={"unit": _UNITS.get(type(source), "passage")})),
            model=checkpoint.label,
            text=source.label if source else SELF,
            ok=_passes(comparison, options),
        )
        for source, comparisons in zip(sources, compare(work, checkpoints, sources, options), strict=True)
        for checkpoint, comparison in zip(checkpoints[1:], comparisons, strict=True)
    ]
    result = CompareResult(
        **{name: getattr(rows[0], name) for name in Comparison.model_fields},
        a=checkpoints[0].label,
        b=rows[0].model,
        text=rows[0].text,
        max_kl=options.max_kl,
        min_cosine=options.min_cosine,
        ok=all(row.ok for row in rows),
        rows=rows,
    )
    return work.finish(result)


def compare_on(work: Workspace, a: Checkpoint, b: Checkpoint, passages: list[Passage]) -> Comparison:
    """Two models of one kind, on passages that a command has kept back to judge its own output."""
    tokens = sum(len(turn.content) for passage in passages for turn in passage.turns) // _FEWEST_LETTERS
    first, second = models = open_running(work.runner, work.classes, [a, b], tokens=tokens, whole=False)
    with first, second:
        entrants = _on_passages(work, models, passages)
        _run(entrants)
    return _summarise(
        first.kind, [passage.shown for passage in passages], entrants[0].sums, entrants[1].sums, work.seed
    )


def as_trained(work: Workspace, model: Model) -> Checkpoint:
    """A model whose adapters are added without rounding, and to the quantized base where one was trained on that."""
    if not model.adapters:
        return work.load(model)
    checkpoint = model.base
    for adapter in model.adapters:
        if base_as := trained_base_as(checkpoint, adapter):
            work.notes.append(f"{adapter.label} runs on its base as bitsandbytes rounded it for training.")
        checkpoint = apply_adapter(
            work.runner, work.classes, checkpoint, adapter, dtype="float32", base_as=base_as, any_base=work.any_base
        ).checkpoint
    return work.load(replace(model, base=checkpoint, adapters=()))


def _summarise(kind: str, texts: Sequence[str], a: _Measurements, b: _Measurements, seed: int) -> Comparison:
    """`texts` stand for the passages in the list of the worst."""
    first, second, embeds = a.scores, b.scores, kind == "embedding"
    has_kl = b.has_divergence and not embeds

    def per_prediction(sums: ArrayLike) -> Estimate:
        return ratio(sums, second.predictions, seed)

    def per_byte(sums: ArrayLike) -> Estimate | None:
        return None if a.nbytes is None else ratio(sums, a.nbytes, seed)

    def share(hits: ArrayLike) -> Estimate | None:
        return ratio(hits, np.ones(np.size(hits)), seed) if np.size(hits) else None

    divergence = second.divergence / np.maximum(second.predictions, 1)
    extra_bits = None if a.nbytes is None else (second.bits - first.bits) / np.maximum(a.nbytes, 1)
    neighbours = _neighbour_agreement(a.embeddings, b.embeddings) if embeds else np.empty(0)
    badness = divergence if b.has_divergence else -neighbours if extra_bits is None else extra_bits
    worst: dict[str, int] = {}
    for index in np.argsort(-badness, kind="stable"):
        worst.setdefault(texts[index], index)
    return Comparison(
        kind=kind,
        passages=len(texts),
        predictions=int(second.predictions.sum()) if b.has_divergence else None,
        kl=per_prediction(second.divergence) if has_kl else None,
        top1_agreement=per_prediction(second.agreed) if has_kl else None,
        bits_per_byte_a=per_byte(first.bits),
        bits_per_byte_b=per_byte(second.bits),
        bits_per_byte_difference=per_byte(second.bits - first.bits),
        answers=int(first.has_answer.sum()),
        exact_answers_a=share(first.is_exact),
        exact_answers_b=share(second.is_exact),
        cosine=per_prediction(1 - second.divergence) if embeds and b.has_divergence else None,
        neighbour_agreement=share(neighbours),
        layers=[LayerDivergence(name=name, error=total / count) for name, (total, count) in b.layers.items()],
        worst=[
            WorstPassage(
                text=text,
                kl=divergence[index] if has_kl else None,
                extra_bits_per_byte=None if extra_bits is None else extra_bits[index],
                cosine=1 - divergence[index] if embeds and b.has_divergence else None,
            )
            for text, index in islice(worst.items(), _WORST_SHOWN)
        ],
    )


def _measurements_for(model: RunningModel, passages: Sequence[Passage]) -> _Measurements:
    nbytes = [model.encoder.scored_bytes(passage) for passage in passages] if model.writes else None
    return _Measurements(Scores(model.label, len(passages), with_stops=False), nbytes)


def _add_prediction(sums: _Measurements, prediction: Prediction, reference: Prediction | None = None) -> None:
    if prediction.is_embedding:
        passages = (example.passage for example in prediction.batch.examples)
        sums.embeddings |= zip(passages, prediction.rows.cpu(), strict=True)
        if reference and reference.rows.shape != prediction.rows.shape:
            sums.has_divergence, reference = False, None
    sums.scores.add(prediction, reference)


def ratio(sums: ArrayLike, counts: ArrayLike, seed: int) -> Estimate:
    """Σ sums / Σ counts, with a 95% bootstrap interval. It resamples whole passages, whose tokens go together."""
    top, bottom, rng = np.array(sums, float), np.array(counts, float), np.random.default_rng(abs(seed))
    draws = (rng.integers(len(top), size=len(top)) for _ in range(_RESAMPLES))
    low, high = np.quantile([top[draw].sum() / max(bottom[draw].sum(), 1) for draw in draws], [0.025, 0.975])
    return Estimate(value=top.sum() / max(bottom.sum(), 1), low=low, high=high)


def _compare_running(
    work: Workspace, checkpoints: list[Checkpoint], sources: Sequence[Source], options: CompareOptions
) -> Iterator[list[Comparison]]:
    has_media = any(isinstance(source, MediaFolder) for source in sources)
    generates = any(not isinstance(source, TextFile) or source.has_prompts for source in sources)
    tokens = WAVE_TOKENS if has_media else options.max_tokens
    models = open_running(work.runner, work.classes, checkpoints, tokens=tokens, generates=generates, whole=False)
    reference = models[0]
    # One pass is as fast block by block. Only a model that is read again and again gains from staying in memory.
    if generates and reference.writes:
        reference.hold()
    if has_media or len(sources) > 1 or tokens > WAVE_TOKENS:
        for model in models:
            model.hold()
    for source in sources:
        assert not isinstance(source, QuestionFile)
        if isinstance(source, MediaFolder):
            texts, entrants = _on_media(work, models, source, options)
        else:
            texts, entrants = _on_text(work, models, source, options)
        if options.max_kl is not None and (apart := [one.model.label for one in entrants if not one.is_paired]):
            raise RegraftError(
                f"--max-kl cannot be checked: {reference.label} and {apart[0]} have different tokenizers, so there is "
                "no KL."
            )
        _run(entrants)
        yield [_summarise(reference.kind, texts, entrants[0].sums, other.sums, work.seed) for other in entrants[1:]]
        work.warnings += reference.warnings


def _on_text(
    work: Workspace, models: list[RunningModel], file: TextFile | None, options: CompareOptions
) -> tuple[list[str], list[_Entrant]]:
    reference, *others = models
    for model in models:
        model.require_text()
    _require_comparable(models, options)
    sample = sample_text(reference, file, least=options.least_tokens, most=options.max_tokens, seed=work.seed)
    work.notes += sample.notes
    passages = sample.passages
    if not reference.writes:
        passages = [passage for passage in passages if all(model.examples([passage]) for model in others)]
    return [passage.shown for passage in passages], _on_passages(work, models, passages)


def _on_passages(work: Workspace, models: list[RunningModel], passages: list[Passage]) -> list[_Entrant]:
    reference, *others = models
    pads = all(model.pads for model in models)
    batches = batched(reference.examples(passages), pads=pads)
    entrants = [_Entrant(reference, batches, _measurements_for(reference, passages))]
    for model in others:
        sums = _measurements_for(model, passages)
        if reference.kind != "embedding" and _shares_token_ids(reference, model, batches):
            model.require_embedded(max(max(ids) for ids in _sequences(batches)))
            entrants.append(_Entrant(model, batches, sums, label_order=_label_order(work, reference, model)))
        elif reference.kind in ("embedding", "classifier"):
            paired = _in_order_of(batches, model.examples(passages))
            entrants.append(_Entrant(model, paired, sums, label_order=_label_order(work, reference, model)))
        elif reference.writes:
            work.notes.append(f"The tokenizers differ, so for {model.label} only bits per byte and answers compare.")
            sums.has_divergence = False
            entrants.append(_Entrant(model, model.batches(passages), sums, is_paired=False))
        else:
            raise RegraftError(
                f"{reference.label} and {model.label} predict for each token, and their tokenizers differ."
            )
    return entrants


def _on_media(
    work: Workspace, models: list[RunningModel], folder: MediaFolder, options: CompareOptions
) -> tuple[list[str], list[_Entrant]]:
    reference, processors = models[0], [media.processor_of(model, folder) for model in models]
    _require_comparable(models, options)
    names = _sampled(work, folder.names, max(options.max_tokens // _TOKENS_FOR_A_FILE, 2), folder.label, "file")
    entrants: list[_Entrant] = []
    answers: list[list[int]] = []
    for model, processor in zip(models, processors, strict=True):
        examples = media.media_examples(model, processor, folder, names)
        if model.writes:
            if not _one_within_other(*(one.tokenizer.get_vocab() for one in (processors[0], processor))):
                raise RegraftError(f"{reference.label} and {model.label} have different tokenizers.")
            answers = answers or media.generate_answers(reference, examples)
            examples = [media.with_answer(model, processor, *pair) for pair in zip(examples, answers, strict=True)]
        sums = _Measurements(Scores(model.label, len(names)))
        batches = [Batch((example,)) for example in examples]
        entrants.append(_Entrant(model, batches, sums, label_order=_label_order(work, reference, model)))
    return names, entrants


def _compare_decisions(
    work: Workspace, checkpoints: list[Checkpoint], sources: Sequence[Source], options: CompareOptions
) -> Iterator[list[Comparison]]:
    """Decision models are small, and the laya package builds them, so they run whole and one after another."""
    if other := next((checkpoint for checkpoint in checkpoints if not is_decision_model(checkpoint)), None):
        raise RegraftError(f"{other.label} is not a decision model, so it does not compare with one.")
    _require_gate_fits("decision", checkpoints[0].label, options)
    for source in sources:
        if not isinstance(source, QuestionFile):
            raise RegraftError(
                f"{checkpoints[0].label} is a decision model. Give --text a file of rows with `state` and `questions`."
            )
        most = max(options.max_tokens // _TOKENS_FOR_A_FILE, 2)
        asked = _sampled(work, source.questions, most, source.label, "question")
        logits = [load_decision(work.runner, checkpoint).calibrated_logits(asked) for checkpoint in checkpoints]
        sums = [_Measurements(Scores(checkpoint.label, len(asked))) for checkpoint in checkpoints]
        for index, rows in enumerate(zip(*logits, strict=True)):
            batch = Batch((Example({}, passage=index),))
            predictions = [Prediction(batch, row[None], torch.zeros(1, dtype=torch.int64)) for row in rows]
            for measurements, prediction in zip(sums, predictions, strict=True):
                _add_prediction(measurements, prediction, predictions[0])
        texts = [question.shown for question in asked]
        yield [_summarise("decision", texts, sums[0], other, work.seed) for other in sums[1:]]


def _run(entrants: list[_Entrant]) -> None:
    """Take the models through their blocks side by side, and then through their heads a batch at a time."""
    reference, paired = entrants[0], [entrant for entrant in entrants if entrant.is_paired]
    alike = [entrant for entrant in paired if _has_same_layers(reference, entrant)]
    total = sum(len(entrant.batches) * max(len(entrant.model.blocks), 1) for entrant in entrants)
    with progress.steps("Comparing predictions", total) as advance:
        first = 0
        for wave in waves(reference.batches):
            part, first = slice(first, first + len(wave)), first + len(wave)
            walks = {
                one: one.model.walk(one.batches[part], after=one.model.blocks if one in alike else (), advance=advance)
                for one in paired
            }
            for stops in zip(*(walks[entrant] for entrant in alike), strict=False):
                for entrant, stop in zip(alike[1:], stops[1:], strict=True):
                    _add_layer(entrant.sums, stops[0], stop)
            predictions = [walk.predictions() for walk in walks.values()]
            for _ in wave:
                _add_batch(paired, predictions)
    for entrant in entrants:
        if not entrant.is_paired:
            for prediction in entrant.model.predict(entrant.batches, "Comparing predictions"):
                _add_prediction(entrant.sums, prediction)


def _add_batch(entrants: list[_Entrant], predictions: list[Iterator[Prediction]]) -> None:
    """Only the reference's logits and one other model's exist at a time."""
    wanted = next(predictions[0])
    _add_prediction(entrants[0].sums, wanted)
    for entrant, others in zip(entrants[1:], predictions[1:], strict=True):
        _add_prediction(entrant.sums, _aligned(entrant, next(others), wanted), wanted)


def _aligned(entrant: _Entrant, prediction: Prediction, wanted: Prediction) -> Prediction:
    rows, order = prediction.rows, entrant.label_order
    if len(rows) != len(wanted.rows):
        raise RegraftError(
            f"{entrant.model.label} makes {len(rows):,} predictions where the first model makes {len(wanted.rows):,}, "
            "so they do not compare."
        )
    if not order:
        return prediction
    if entrant.model.kind == "classifier" and len(rows) > len(prediction.batch.examples):  # A row for each label.
        return replace(prediction, rows=rows.view(-1, len(order), 2)[:, order].flatten(0, 1))
    return replace(prediction, rows=rows[:, [*order, *range(len(order), rows.shape[1])]])


def _add_layer(sums: _Measurements, wanted: Stop, given: Stop) -> None:
    """Each token counts alike. A few carry huge activations, which would otherwise decide the figure alone."""
    if wanted.name != given.name:
        return
    for first, second in zip(wanted.calls, given.calls, strict=False):
        if first.output is not None and second.output is not None and first.output.shape == second.output.shape:
            states, others = first.outputs(), second.outputs()
            errors = (others - states).norm(dim=-1) / states.norm(dim=-1).clamp(min=1e-6)
            total, count = sums.layers.get(given.name, (0.0, 0))
            sums.layers[given.name] = total + float(errors.sum()), count + errors.numel()


def _neighbour_agreement(first: dict[int, Tensor], second: dict[int, Tensor]) -> NDArray[np.float64]:
    """For each passage, the share of its nearest others under one model that are among its nearest under the other."""
    if len(first) < 3:
        return np.empty(0)
    count = min(max(len(first) // 4, 1), _NEIGHBOURS)

    def nearest(embeddings: dict[int, Tensor]) -> Iterator[Tensor]:
        units = functional.normalize(torch.stack([embeddings[index] for index in range(len(embeddings))]), dim=1)
        for start in range(0, len(units), _ROWS_AT_ONCE):
            similarities = units[start : start + _ROWS_AT_ONCE] @ units.T
            similarities.diagonal(start).fill_(-torch.inf)
            yield similarities.topk(count).indices

    a, b = (torch.cat(list(nearest(embeddings))) for embeddings in (first, second))
    return a[:, :, None].eq(b[:, None, :]).any(2).double().mean(1).numpy()


def _require_comparable(models: list[RunningModel], options: CompareOptions) -> None:
    reference = models[0]
    for model in models:
        if model.kind != reference.kind:
            raise RegraftError(
                f"{reference.label} ({reference.kind}) and {model.label} ({model.kind}) make different kinds of "
                "prediction."
            )
    _require_gate_fits(reference.kind, reference.label, options)


def _require_gate_fits(kind: str, label: str, options: CompareOptions) -> None:
    if kind == "embedding" and options.max_kl is not None:
        raise RegraftError(f"--max-kl cannot be checked: {label} gives embeddings. Use --min-cosine.")
    if kind != "embedding" and options.min_cosine is not None:
        raise RegraftError(f"--min-cosine cannot be checked: {label} gives no embeddings. Use --max-kl.")


def _passes(comparison: Comparison, options: CompareOptions) -> bool:
    if options.min_cosine is not None:
        if comparison.cosine is None:
            raise RegraftError("--min-cosine cannot be checked: the embeddings are of different widths.")
        return comparison.cosine.value >= options.min_cosine
    return options.max_kl is None or (comparison.kl is not None and comparison.kl.value <= options.max_kl)


def _sampled(work: Workspace, items: list[_Item], most: int, label: str, noun: str) -> list[_Item]:
    if len(items) <= most:
        return items
    work.notes.append(f"Used a sample of {wording.count(most, noun)} from {label}; --max-tokens sets how many.")
    return random.Random(work.seed).sample(items, most)


def _shares_token_ids(a: RunningModel, b: RunningModel, batches: list[Batch]) -> bool:
    """Whether B can read A's ids. Tokens that only one of them has do no harm while the text has none."""
    first, second = (model.encoder.tokenizer.get_vocab() for model in (a, b))
    known = set(second.values())
    return _one_within_other(first, second) and all(map(known.issuperset, _sequences(batches)))


def _one_within_other(first: dict[str, int], second: dict[str, int]) -> bool:
    return first.items() <= second.items() or second.items() <= first.items()


def _sequences(batches: list[Batch]) -> Iterator[list[int]]:
    for example in (example for batch in batches for example in batch.examples):
        yield from filter(None, (*example.ids.values(), example.targets))


def _in_order_of(batches: list[Batch], examples: list[Example]) -> list[Batch]:
    """Another model's examples, one for each passage, in the same batches."""
    return [Batch(tuple(examples[example.passage] for example in batch.examples)) for batch in batches]


def _has_same_layers(a: _Entrant, b: _Entrant) -> bool:
    """Whether their hidden states stand for the same tokens at the same places."""
    return a.model.blocks == b.model.blocks and list(_sequences(a.batches)) == list(_sequences(b.batches))


def _label_order(work: Workspace, a: RunningModel, b: RunningModel) -> list[int] | None:
    """Where each of A's labels is in B, if B has them in another order."""
    if a.kind not in ("classifier", "encoder"):
        return None
    first, second = ([str(name).casefold() for _, name in sorted(model.config.id2label.items())] for model in (a, b))
    if len(first) != len(second):
        raise RegraftError(
            f"{a.label} has {len(first)} labels and {b.label} has {len(second)}, so they do not compare."
        )
    if first == second or sorted(first) != sorted(second):
        return None
    work.notes.append(f"The labels are in another order in {b.label}, and were matched by name.")
    return [second.index(name) for name in first]
