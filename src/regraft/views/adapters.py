"""The results of the `adapter` commands, for the terminal."""

from collections.abc import Iterator
from pathlib import Path

from rich.console import RenderableType

from regraft import wording
from regraft.lora.results import BindResult, CheckResult, ConvertResult, RewriteResult
from regraft.views.fits import fit_facts, fit_tables
from regraft.views.lora import factored
from regraft.views.text import facts, labelled, names, next_step, text, whole_size, wrote


def show_bind(result: BindResult) -> Iterator[RenderableType]:
    yield wrote(result.output, f"{result.adapter}, bound to {result.base}", dry_run=result.dry_run)
    yield facts([("fingerprint", result.fingerprint)])
    if not result.dry_run:
        yield next_step("adapter", "check", result.base, result.output)


def show_check(result: CheckResult) -> Iterator[RenderableType]:
    where = f" in {result.runtime}" if result.runtime else ""
    if result.ok:
        relation = "is bound to" if result.bound else "fits"
        yield text(f"{result.adapter} is sound{where}, and {relation} {result.base}", "bold")
        if result.bound:
            yield next_step("apply", result.base, result.adapter, "-o", "merged")
        return
    yield text(f"{result.adapter} is not safe to use on {result.base}{where}", "bold red")
    yield from (labelled("  fault", fault, "red") for fault in result.faults)
    if result.runtime in ("vllm", "llama.cpp") and not result.differing:
        yield next_step("adapter", "resize", result.adapter, "--portable", "-o", "portable")


def show_convert(result: ConvertResult) -> Iterator[RenderableType]:
    yield wrote(
        result.output, f"{result.adapter}, from {result.source_format} to {result.format}", dry_run=result.dry_run
    )
    contents = f"{wording.count(result.modules, 'module')}, {whole_size(result.size)}"
    yield facts([("files", wording.listing(result.files)), ("holds", contents)])
    if not result.dry_run:
        yield next_step("verify", result.output)


def show_rewrite(result: RewriteResult) -> Iterator[RenderableType]:
    terms = zip(result.weights, result.adapters, strict=True)
    source = " + ".join(name if weight == 1 else f"{weight:g} × {name}" for weight, name in terms)
    if result.fit:
        source = f"one adapter fitted to {wording.listing(result.adapters)}"
    output = Path(result.output, result.file) if result.file else result.output
    yield wrote(output, f"{source}, {whole_size(result.size)}", dry_run=result.dry_run)
    error = f"{wording.percent(result.error)} of the change; worst {wording.percent(result.worst_error)}"
    if result.worst_error <= 1e-6:
        error = "none beyond rounding"
    yield facts(
        [
            *(fit_facts(result.fit) if result.fit else ()),
            ("factored", factored(result)),
            ("weight error", None if result.fit else error),
            ("stored whole", names(result.carried)),
        ]
    )
    if result.fit:
        yield from fit_tables(result.fit)
        yield ""
    if not result.dry_run:
        yield next_step("adapter", "check", "BASE", result.output)
