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
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.decision import is_decision_model
from regraft.checks.answers import answered_prompts
from regraft.checks.results import AnsweredPrompt, CompareResult, ComparisonRow, LayerDivergence, WorstPassage
from regraft.data.conversations import Passage
from regraft.data.media import MediaFolder
from regraft.data.questions import QuestionFile
from regraft.data.text import Text
from regraft.engine import progress
from regraft.errors import RegraftError
from regraft.fitting.kl import Scores, ratio, share
from regraft.fitting.text import sample_text
from regraft.inputs import Model
from regraft.models.running import media
from regraft.models.running.decision import load_decision
from regraft.models.running.examples import BATCH_TOKENS, DEFAULT_CONTEXT, WAVE_TOKENS, Batch, Example, batched, waves
from regraft.models.running.memory import open_running
from regraft.models.running.model import RunningModel
from regraft.models.running.walk import Prediction, Stop
from regraft.options import SELF
from regraft.results import Estimate
from regraft.workspace import Workspace

Source = Text | MediaFolder | QuestionFile | None
"""None stands for text that the reference generates."""

_Item = TypeVar("_Item")
_Findings = tuple[list[ComparisonRow], list[AnsweredPrompt]]
"""What one source shows."""
_UNITS: dict[type, str] = {MediaFolder: "file", QuestionFile: "question"}
_LONG_PASSAGES, _LONGEST_WINDOW = 2, 8192
_WORST_SHOWN = 5
_NEIGHBOURS = 10
_ROWS_AT_ONCE = 256
_TOKENS_FOR_A_FILE = 125  # What an image or a sound counts as under --max-tokens.


@dataclass(frozen=True)
class CompareOptions:
    max_tokens: int
    least_tokens: int
    max_kl: float | None
    min_cosine: float | None
    context: int | None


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
class _Compared:
    """A model and its batches. Those that can be compared row by row are in the reference's order."""

    model: RunningModel
    batches: list[Batch]
    sums: _Measurements
    is_paired: bool = True
    label_order: list[int] | None = None


def compare_models(
    work: Workspace, models: Sequence[Model], sources: Sequence[Source], options: CompareOptions
) -> CompareResult:
    checkpoints = [work.load(model) for model in models]
    compare = _compare_decisions if any(map(is_decision_model, checkpoints)) else _compare_running
    findings = list(compare(work, checkpoints, sources, options))
    rows = [
        row.model_copy(
            update={
                "text": source.label if source else SELF,
                "unit": _UNITS.get(type(source), "passage"),
                "ok": _passes(row, options),
            }
        )
        for source, (of_source, _) in zip(sources, findings, strict=True)
        for row in of_source
    ]
    return work.finish(
        CompareResult(
            a=checkpoints[0].label,
            rows=rows,
            ok=all(row.ok for row in rows),
            max_kl=options.max_kl,
            min_cosine=options.min_cosine,
            prompts=[prompt for _, prompts in findings for prompt in prompts],
        )
    )


def _summarise(kind: str, texts: Sequence[str], a: _Measurements, b: _Measurements, seed: int) -> ComparisonRow:
    """`texts` stand for the passages in the list of the worst."""
    first, second, embeds = a.scores, b.scores, kind == "embedding"
    has_kl = b.has_divergence and not embeds

    def per_prediction(sums: ArrayLike) -> Estimate:
        return ratio(sums, second.predictions, seed)

    def per_byte(sums: ArrayLike) -> Estimate | None:
        return None if a.nbytes is None else ratio(sums, a.nbytes, seed)

    def share_of(hits: NDArray[np.bool_]) -> Estimate | None:
        return share(hits) if hits.size else None

    divergence = second.divergence / np.maximum(second.predictions, 1)
    extra_bits = None if a.nbytes is None else (second.bits - first.bits) / np.maximum(a.nbytes, 1)
    neighbours = _neighbour_agreement(a.embeddings, b.embeddings) if embeds else np.empty(0)
    badness = divergence if b.has_divergence else -neighbours if extra_bits is None else extra_bits
    worst: dict[str, int] = {}
    for index in np.argsort(-badness, kind="stable"):
        worst.setdefault(texts[index], index)
    return ComparisonRow(
        model=second.label,
        text="",
        kind=kind,
        passages=len(texts),
        predictions=int(second.predictions.sum()) if b.has_divergence else None,
        kl=per_prediction(second.divergence) if has_kl else None,
        top1_agreement=per_prediction(second.agreed) if has_kl else None,
        bits_per_byte_a=per_byte(first.bits),
        bits_per_byte_b=per_byte(second.bits),
        bits_per_byte_difference=per_byte(second.bits - first.bits),
        answers=int(first.has_answer.sum()),
        exact_answers_a=share_of(first.is_exact),
        exact_answers_b=share_of(second.is_exact),
        cosine=per_prediction(1 - second.divergence) if embeds and b.has_divergence else None,
        neighbour_agreement=ratio(neighbours, np.ones(neighbours.size), seed) if neighbours.size else None,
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
    nbytes = [model.encoder.scored_bytes(passage) for passage in passages] if model.can_generate else None
    return _Measurements(Scores(model.label, len(passages)), nbytes)


def _add_prediction(sums: _Measurements, prediction: Prediction, reference: Prediction | None = None) -> None:
    if prediction.is_embedding:
        passages = (example.passage for example in prediction.batch.examples)
        sums.embeddings |= zip(passages, prediction.rows.cpu(), strict=True)
        if reference and reference.rows.shape != prediction.rows.shape:
            sums.has_divergence, reference = False, None
    sums.scores.add(prediction, reference)


def _compare_running(
    work: Workspace, checkpoints: list[Checkpoint], sources: Sequence[Source], options: CompareOptions
) -> Iterator[_Findings]:
    has_media = any(isinstance(source, MediaFolder) for source in sources)
    generates = any(not isinstance(source, Text) or source.has_prompts for source in sources)
    tokens, context = (
        WAVE_TOKENS if has_media else options.max_tokens,
        options.context or _long_context(work, checkpoints),
    )
    models = open_running(
        work.runner, work.classes, checkpoints, tokens=tokens, generates=generates, whole=has_media, context=context
    )
    reference = models[0]
    for source in sources:
        assert not isinstance(source, QuestionFile)
        if isinstance(source, MediaFolder):
            passages, (texts, compared) = list[Passage](), _on_media(work, models, source, options)
        else:
            passages = _passages(work, models, source, options)
            texts, compared = [passage.shown for passage in passages], _on_passages(work, models, passages)
        if options.max_kl is not None and (apart := [one.model.label for one in compared if not one.is_paired]):
            raise RegraftError(
                f"--max-kl cannot be checked: {reference.label} and {apart[0]} have different tokenizers, so there is "
                "no KL."
            )
        _run(compared)
        rows = [_summarise(reference.kind, texts, compared[0].sums, other.sums, work.seed) for other in compared[1:]]
        yield rows, _answers(work, compared, passages, source.label if source else SELF)


def _answers(work: Workspace, compared: list[_Compared], passages: list[Passage], source: str) -> list[AnsweredPrompt]:
    """Models that agree on every token of a passage would only say the same, so they generate nothing for it."""
    reference, *others = compared
    if not (passages and reference.model.can_generate):
        return []
    sums = [one.sums.scores for one in others]
    differs = np.any([scores.agreed < scores.predictions for scores in sums], 0)
    divergence = np.max([scores.divergence / np.maximum(scores.predictions, 1) for scores in sums], 0)
    worst = [passages[at] for at in np.argsort(-divergence, kind="stable") if differs[at]]
    models = {one.model: reference.model if one.is_paired else one.model for one in compared}
    return answered_prompts(work, worst, source, models)


def _long_context(work: Workspace, checkpoints: Sequence[Checkpoint]) -> int:
    """Enough to pass any of the models' sliding windows, behind which another window or RoPE would show."""
    configs = [
        work.classes.own(one).model.config.get_text_config() for one in checkpoints if work.classes.own(one).model
    ]
    windows = [getattr(config, "sliding_window", None) for config in configs]
    passed = [window + BATCH_TOKENS for window in windows if isinstance(window, int) and window <= _LONGEST_WINDOW]
    return max([DEFAULT_CONTEXT, *passed])


def _passages(work: Workspace, models: list[RunningModel], file: Text | None, options: CompareOptions) -> list[Passage]:
    reference, *others = models
    for model in models:
        model.require_text()
    _require_comparable(models, options)
    usual = options.context or DEFAULT_CONTEXT
    sample = sample_text(work, reference, file, least=options.least_tokens, most=options.max_tokens, context=usual)
    work.notes += sample.notes
    passages = sample.passages
    if file and reference.kind == "causal" and (window := reference.encoder.window) > usual:
        passages = [*passages, *file.long_passages(_LONG_PASSAGES, window, work.seed)]
    if not reference.can_generate:
        passages = [passage for passage in passages if all(model.examples([passage]) for model in others)]
    return passages


def _on_passages(work: Workspace, models: list[RunningModel], passages: list[Passage]) -> list[_Compared]:
    reference, *others = models
    pads = all(model.pads for model in models)
    batches = batched(reference.examples(passages), pads=pads)
    compared = [_Compared(reference, batches, _measurements_for(reference, passages))]
    for model in others:
        sums = _measurements_for(model, passages)
        if reference.kind != "embedding" and _shares_token_ids(reference, model, batches):
            model.require_embedded(max(max(ids) for ids in _sequences(batches)))
            compared.append(_Compared(model, batches, sums, label_order=_label_order(work, reference, model)))
        elif reference.kind in ("embedding", "classifier"):
            paired = _in_order_of(batches, model.examples(passages))
            compared.append(_Compared(model, paired, sums, label_order=_label_order(work, reference, model)))
        elif reference.can_generate:
            work.notes.append(f"The tokenizers differ, so for {model.label} only bits per byte and answers compare.")
            sums.has_divergence = False
            compared.append(_Compared(model, model.batches(passages), sums, is_paired=False))
        else:
            raise RegraftError(
                f"{reference.label} and {model.label} predict for each token, and their tokenizers differ."
            )
    return compared


def _on_media(
    work: Workspace, models: list[RunningModel], folder: MediaFolder, options: CompareOptions
) -> tuple[list[str], list[_Compared]]:
    reference, processors = models[0], [media.processor_of(model, folder) for model in models]
    _require_comparable(models, options)
    names = _sampled(work, folder.names, max(options.max_tokens // _TOKENS_FOR_A_FILE, 2), folder.label, "file")
    compared: list[_Compared] = []
    answers: list[list[int]] = []
    for model, processor in zip(models, processors, strict=True):
        examples = media.media_examples(model, processor, folder, names)
        if model.can_generate:
            if not _one_within_other(*(one.tokenizer.get_vocab() for one in (processors[0], processor))):
                raise RegraftError(f"{reference.label} and {model.label} have different tokenizers.")
            answers = answers or media.generate_answers(reference, examples)
            examples = [media.with_answer(model, processor, *pair) for pair in zip(examples, answers, strict=True)]
        sums = _Measurements(Scores(model.label, len(names)))
        batches = [Batch((example,)) for example in examples]
        compared.append(_Compared(model, batches, sums, label_order=_label_order(work, reference, model)))
    return names, compared


def _compare_decisions(
    work: Workspace, checkpoints: list[Checkpoint], sources: Sequence[Source], options: CompareOptions
) -> Iterator[_Findings]:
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
        yield [_summarise("decision", texts, sums[0], other, work.seed) for other in sums[1:]], []


def _run(compared: list[_Compared]) -> None:
    """Take the models through their blocks side by side, and then through their heads a batch at a time."""
    reference, paired = compared[0], [one for one in compared if one.is_paired]
    alike = [one for one in paired if _has_same_layers(reference, one)]
    total = sum(len(one.batches) * max(len(one.model.blocks), 1) for one in compared)
    with progress.steps("Comparing predictions", total) as advance:
        first = 0
        for wave in waves(reference.batches):
            part, first = slice(first, first + len(wave)), first + len(wave)
            walks = {
                one: one.model.walk(one.batches[part], after=one.model.blocks if one in alike else (), advance=advance)
                for one in paired
            }
            for stops in zip(*(walks[one] for one in alike), strict=False):
                for one, stop in zip(alike[1:], stops[1:], strict=True):
                    _add_layer(one.sums, stops[0], stop)
            predictions = [walk.predictions() for walk in walks.values()]
            for _ in wave:
                _add_batch(paired, predictions)
    for one in compared:
        if not one.is_paired:
            for prediction in one.model.predict(one.batches, "Comparing predictions"):
                _add_prediction(one.sums, prediction)


def _add_batch(compared: list[_Compared], predictions: list[Iterator[Prediction]]) -> None:
    """Only the reference's logits and one other model's exist at a time."""
    wanted = next(predictions[0])
    _add_prediction(compared[0].sums, wanted, wanted)
    for one, others in zip(compared[1:], predictions[1:], strict=True):
        _add_prediction(one.sums, _aligned(one, next(others), wanted), wanted)


def _aligned(one: _Compared, prediction: Prediction, wanted: Prediction) -> Prediction:
    rows, order = prediction.rows, one.label_order
    if len(rows) != len(wanted.rows):
        raise RegraftError(
            f"{one.model.label} makes {len(rows):,} predictions where the first model makes {len(wanted.rows):,}, "
            "so they do not compare."
        )
    if not order:
        return prediction
    if one.model.kind == "classifier" and len(rows) > len(prediction.batch.examples):  # A row for each label.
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


def _passes(comparison: ComparisonRow, options: CompareOptions) -> bool:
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


def _has_same_layers(a: _Compared, b: _Compared) -> bool:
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
