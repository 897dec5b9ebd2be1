"""The results of transplant and audit, for the terminal."""

from collections import Counter
from collections.abc import Iterator

from rich.console import RenderableType
from rich.text import Text

from regraft import wording
from regraft.views.checks import interval
from regraft.views.text import facts, names, next_step, text, whole_size, wrote
from regraft.vocab.results import AuditResult, Size, TextScores, TransplantResult

_STYLES = {"pass": "green", "warn": "bold yellow", "fail": "bold red"}


def show_transplant(result: TransplantResult) -> Iterator[RenderableType]:
    yield wrote(result.output, f"{transplanted(result)}, {whole_size(result.size)}", dry_run=result.dry_run)
    method = result.method + (f" with k = {result.k}, from {result.anchors:,} anchors" if result.k else "")
    counts = Counter(check.status for check in result.checks)
    moved = (f"{one.field} {one.old} → {'none' if one.new is None else one.new}" for one in result.ids)
    yield facts(
        [
            ("shared", f"{wording.count(result.shared, 'token')}, copied"),
            ("new", f"{wording.count(result.new, 'token')}, by {method}" if result.new else "none"),
            ("residual", None if result.residual is None else f"{result.residual:.3f} of a row's norm"),
            ("padding", wording.count(result.padding, "row") if result.padding else None),
            ("by role", wording.listing(f"{token!r} from {source!r}" for token, source in result.by_role.items())),
            ("mapped", wording.listing(f"{one.token!r} from {one.text!r}" for one in result.mapped)),
            ("untrained", wording.listing(map(repr, result.untrained))),
            ("rebuilt", names(result.tables)),
            ("kept wider", names(result.spared)),
            ("stored ids", wording.listing(dict.fromkeys(moved))),
            *(_scores(result.scores) if result.scores else []),
            ("checks", ", ".join(f"{count} {status}" for status, count in counts.items())),
        ]
    )
    if not result.dry_run:
        yield next_step("audit", result.base, result.donor or result.output, result.output)


def show_audit(result: AuditResult) -> Iterator[RenderableType]:
    counts = Counter(check.status for check in result.checks)
    if result.ok:
        doubts = f", with {wording.count(counts['warn'], 'warning')}" if counts["warn"] else ""
        yield text(f"{result.output} passes its audit{doubts}", "bold")
    else:
        yield text(f"{result.output} fails {wording.count(counts['fail'], 'check')}", "bold red")
    yield facts(
        [*((size.role, _size(size)) for size in result.sizes), *(_scores(result.scores) if result.scores else [])]
    )
    width = max(len(check.name) for check in result.checks)
    for check in result.checks:
        yield Text.assemble(
            (f"  {check.status}", _STYLES[check.status]),
            text(f"  {check.name:{width}}", "dim"),
            text(f"  {check.sentence}"),
        )
    if result.ok:
        yield next_step("compare", result.base, result.output, "--text", "FILE")
    else:
        yield next_step("transplant", result.base, result.donor, "-o", "transplanted")


def transplanted(result: TransplantResult) -> str:
    change = f"the tokenizer of {result.donor}" if result.donor else f"{wording.count(result.new, 'token')} more"
    return f"{result.base} with {change}"


def _size(size: Size) -> str:
    stated = "" if size.vocab_size is None else f", vocab_size {size.vocab_size:,}"
    shapes = (f"{name} {'×'.join(map(str, shape))}" for name, shape in size.shapes.items())
    return "; ".join([f"{wording.count(size.tokens, 'token')}{stated}", *shapes])


def _scores(scores: TextScores) -> list[tuple[str, str | None]]:
    rise, over_mean_rows = (interval(estimate, "+z.3f") for estimate in (scores.rise, scores.over_mean_rows))
    source = "the base's own text" if scores.text == "self" else scores.text
    return [
        ("measured on", f"{wording.count(scores.passages, 'passage')} of {source}"),
        ("bits per byte", f"{scores.before.value:.3f} → {scores.after.value:.3f}, a change of {rise}"),
        ("mean rows", f"give {scores.mean_rows.value:.3f}; against them, {over_mean_rows}"),
    ]
