"""What a page says first, for a reader who did not run the command."""

from dataclasses import dataclass
from functools import singledispatch
from statistics import fmean

from regraft import wording
from regraft.calibration.results import CalibrateResult, SoupResult
from regraft.checks.results import CompareResult, ComparisonRow
from regraft.fitting.results import FitReport
from regraft.lora.results import ApplyResult, BindResult, ConvertResult, ExtractResult, RewriteResult
from regraft.merging.moe.results import MoeResult
from regraft.merging.results import MergeResult
from regraft.pruning.results import PruneResult
from regraft.quantizing.results import QuantizedFile, QuantizeResult, top1_agreement
from regraft.results import Result
from regraft.sae.results import BankResult, ScanResult
from regraft.views.fits import (
    divergence_in_words,
    has_several_teachers,
    is_judged_by_answers,
    is_measured,
    measure_of,
    text_names,
)
from regraft.views.merging import may_lose_skills
from regraft.views.pruning import on_each_text
from regraft.views.text import span
from regraft.views.vocab import transplanted
from regraft.vocab.results import TransplantResult

_UNMEASURED = "It has not been measured on any text"
_NO_ERROR = 1e-6


@dataclass(frozen=True)
class Verdict:
    headline: str | None = None
    """None where the terminal's first line is a verdict already."""
    explanation: str = ""
    is_fault: bool = False


@singledispatch
def verdict_of(result: Result) -> Verdict:
    return Verdict(is_fault=not getattr(result, "ok", True))


@verdict_of.register
def _merge(result: MergeResult) -> Verdict:
    parents = [model for model in result.models if model != result.base]
    of = wording.series(result.models)
    if result.base and parents[1:]:  # Of only two models, the base is a parent too.
        of = f"{wording.series(parents)}, on {result.base}"
    if is_measured(result.fit):
        return _fitted(result.output, f"a merge of {of}", result.fit)
    method = result.method.replace("_", " ")
    if result.fit:
        scores = f"{result.fit.final.score:.4g}, against {result.fit.steps[0].score:.4g} at the start"
        return Verdict(f"{result.output} scores {scores}", f"It is a merge of {of}, by {method}.")
    doubt = f"{_UNMEASURED}, so it may have lost some of their skills." if may_lose_skills(result) else ""
    if len(result.models) == 1:
        return Verdict(f"{result.output} is made from the layers of {of}")
    return Verdict(f"{result.output} is {'an' if method[0] in 'aeiou' else 'a'} {method} merge of {of}", doubt)


@verdict_of.register
def _moe(result: MoeResult) -> Verdict:
    what = f"a mixture of experts from {wording.series(expert.model for expert in result.experts)}"
    if is_measured(result.fit):
        return _fitted(result.output, what, result.fit)
    return Verdict(f"{result.output} is {what}", f"{_UNMEASURED}, so its routers may choose the wrong expert.")


@verdict_of.register
def _rewrite(result: RewriteResult) -> Verdict:
    adapters = wording.series(result.adapters)
    if is_measured(result.fit):
        return _fitted(result.output, f"one adapter for {adapters}", result.fit)
    ranks = sorted(module.rank for module in result.modules)
    rank = f" at rank {span(map(str, ranks))}" if ranks else ""
    loss = f"misses {wording.percent(result.error)} of the change" if result.error > _NO_ERROR else "loses nothing"
    if result.left_out:
        loss = f"leaves out {wording.count(len(result.left_out), 'tensor')}"
    return Verdict(f"{result.output} holds {adapters}{rank}, and {loss}")


@verdict_of.register
def _extract(result: ExtractResult) -> Verdict:
    if is_measured(result.fit):
        return Verdict(explanation=f"The adapter was fitted to it. {_gain(result.fit)}")
    if result.patch:
        return Verdict(explanation="The adapter and its patch give it back bit for bit.")
    if result.error is None:
        return Verdict()
    is_whole = all(module.within_rounding for module in result.modules) and not result.left_out
    loss = "to within the rounding of its weights" if is_whole else f"and misses {wording.percent(result.error)} of it"
    return Verdict(explanation=f"The adapter holds its change from {result.base}, {loss}.")


@verdict_of.register
def _apply(result: ApplyResult) -> Verdict:
    return Verdict(f"{result.output} is {result.base} with {result.adapter} merged into it")


@verdict_of.register
def _bind(result: BindResult) -> Verdict:
    return Verdict(f"{result.output} is {result.adapter}, bound to {result.base}")


@verdict_of.register
def _convert(result: ConvertResult) -> Verdict:
    return Verdict(f"{result.output} is {result.adapter} in the format {result.format}")


@verdict_of.register
def _quantize(result: QuantizeResult) -> Verdict:
    files = sorted(result.files, key=lambda file: file.size)
    if files[1:]:
        sizes = f"{len(files)} sizes, from {wording.size(files[0].size)} to {wording.size(files[-1].size)}"
        return Verdict(f"{result.model} comes in {sizes}", _ends_of_ladder(files[0], files[-1]))
    label, size = (files[0].label, files[0].size) if files else (result.to, result.size)
    headline = f"{result.model} takes {wording.size(size)} as {label}"
    if not is_measured(result.fit):
        error = f"its weights off by {wording.percent(result.error)}" if result.error else "no error in its weights"
        return Verdict(f"{headline}, with {error}", f"{_UNMEASURED}." if result.error else "")
    agreement = top1_agreement(result.fit)
    kept = "" if agreement is None else f", with {agreement:.1%} of its predictions unchanged"
    return Verdict(headline + kept, _gain(result.fit))


@verdict_of.register
def _prune(result: PruneResult) -> Verdict:
    return Verdict(
        f"{result.output} is {result.model} with {wording.series(result.kept)}, at {result.share:.0%} of its size",
        f"Its {measure_of(result.fit)} from the whole model is {on_each_text(result.fit.final.scores)}.",
    )


@verdict_of.register
def _compare(result: CompareResult) -> Verdict:
    if len(result.rows) == 1:
        return Verdict(_closeness(result.rows[0], result.a), is_fault=not result.ok)
    models = list(dict.fromkeys(row.model for row in result.rows))
    if failed := list(dict.fromkeys(row.model for row in result.rows if not row.ok)):
        verb = "are" if failed[1:] else "is"
        return Verdict(f"{wording.series(failed)} {verb} too far from {result.a}", is_fault=True)
    if any(row.distance is None for row in result.rows):
        return Verdict()
    if len(models) == 1:
        farthest = max(result.rows, key=lambda row: row.distance or 0)
        return Verdict(_closeness(farthest, result.a), "That is on the text where they are farthest apart.")
    closest = min(models, key=lambda model: sum(row.distance or 0 for row in result.rows if row.model == model))
    return Verdict(f"Of {wording.series(models)}, the closest to {result.a} is {closest}")


@verdict_of.register
def _calibrate(result: CalibrateResult) -> Verdict:
    if not (result.before and result.after and (change := result.log_loss_change)):
        return Verdict()
    if change.low <= 0 <= change.high:
        return Verdict(f"Calibrating {result.source} makes no clear difference to its log loss")
    losses = f"from {result.before.log_loss.value:.3f} to {result.after.log_loss.value:.3f}"
    return Verdict(f"Calibrating {result.source} {'lowers' if change.high < 0 else 'raises'} its log loss {losses}")


@verdict_of.register
def _soup(result: SoupResult) -> Verdict:
    if not (result.soup and result.parents):
        return Verdict()
    best = min(result.parents, key=lambda parent: parent.figures.log_loss.value)
    lead = best.log_loss_over_soup
    standing = "better than" if lead.low > 0 else "worse than" if lead.high < 0 else "level with"
    losses = f"{result.soup.log_loss.value:.3f}, against {best.figures.log_loss.value:.3f}"
    headline = f"{result.output} is {standing} its best parent, {best.model}"
    return Verdict(headline, f"With both calibrated, its log loss is {losses}.")


@verdict_of.register
def _transplant(result: TransplantResult) -> Verdict:
    headline = f"{result.output} is {transplanted(result)}"
    if not (scores := result.scores):
        return Verdict(headline, f"{_UNMEASURED}.")
    bits = f"{scores.after.value:.3f} bits per byte to predict a text, where {result.base} takes"
    return Verdict(headline, f"It takes {bits} {scores.before.value:.3f}.")


@verdict_of.register
def _scan(result: ScanResult) -> Verdict:
    alive = f"{result.features - len(result.dead):,} of the {wording.count(result.features, 'feature')}"
    return Verdict(f"{alive} of {result.sae} fire on {result.text}")


@verdict_of.register
def _bank(result: BankResult) -> Verdict:
    rows, features = wording.count(result.rows, "row"), wording.count(result.train_features, "feature")
    return Verdict(f"{result.output} has {rows} for {features} of {result.sae}")


def _fitted(output: str, what: str, fit: FitReport) -> Verdict:
    if not has_several_teachers(fit):
        return Verdict(f"{output} is {what}", _gain(fit))
    skills: dict[str | None, list[str]] = {}
    for name, text in zip(text_names(fit), fit.texts, strict=True):
        skills.setdefault(text.verdict, []).append("the base" if text.is_base else name)
    phrases = {"lost": "has lost", "kept": "keeps", "unclear": "may or may not keep"}
    clauses = [
        f"{verb} the skill{'s' if skills[kind][1:] else ''} of {wording.series(skills[kind])}"
        for kind, verb in phrases.items()
        if kind in skills
    ]
    doubt = " There was too little text to be sure." if "unclear" in skills else ""
    return Verdict(f"{output} {', and '.join(clauses)}", f"It is {what}. {_gain(fit)}{doubt}", "lost" in skills)


def _gain(fit: FitReport) -> str:
    """The output's figure on the held-out text, and what it would be without the fit."""
    steps = fit.final, fit.steps[0]
    if is_judged_by_answers(fit):
        parents = [at for at, text in enumerate(fit.texts) if not text.is_base]
        after, before = (f"{fmean(step.scores[at].exact or 0 for at in parents):.0%}" for step in steps)
        figure = f"On held-out prompts it gives {after} of the answers exactly"
    else:
        after, before = (divergence_in_words(step.divergence or 0) for step in steps)
        figure = f"On held-out text its {measure_of(fit)} is {after}"
    return f"{figure}." if fit.final is fit.steps[0] else f"{figure}, against {before} without the fit."


def _ends_of_ladder(smallest: QuantizedFile, largest: QuantizedFile) -> str:
    def between(first: str, last: str) -> str:
        return f"from {first} in {smallest.label} to {last} in {largest.label}"

    if not (is_measured(smallest.fit) and is_measured(largest.fit)):
        errors = between(wording.percent(smallest.error or 0), wording.percent(largest.error or 0))
        return f"The error in the weights goes {errors}. No file has been measured on any text."
    fits = smallest.fit, largest.fit
    if None in (shares := list(map(top1_agreement, fits))):
        distances = between(*(divergence_in_words(fit.final.divergence or 0) for fit in fits))
        return f"On held-out text, its {measure_of(smallest.fit)} goes {distances}."
    return f"On held-out text, the share of unchanged predictions goes {between(*(f'{one:.1%}' for one in shares))}."


def _closeness(row: ComparisonRow, reference: str) -> str | None:
    if row.top1_agreement:
        return f"{row.model} agrees with {reference} on {row.top1_agreement.value:.1%} of its predictions"
    if row.cosine:
        return f"The embeddings of {row.model} have a cosine of {row.cosine.value:.4f} with those of {reference}"
    if row.bits_per_byte_a and row.bits_per_byte_b:
        ours, theirs = row.bits_per_byte_b.value, row.bits_per_byte_a.value
        return f"{row.model} takes {ours:.3f} bits per byte, where {reference} takes {theirs:.3f}"
    return None
