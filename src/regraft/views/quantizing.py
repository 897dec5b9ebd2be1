"""The result of `quantize`, for the terminal."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from regraft import wording
from regraft.quantizing.results import QuantizedFile, QuantizeResult, top1_agreement
from regraft.views.fits import DETAILS, details_of, divergence_in_words, fit_facts, fit_tables, measure_of
from regraft.views.text import facts, names, next_step, table, whole_size, wrote


def show_quantize(result: QuantizeResult) -> Iterator[RenderableType]:
    is_ladder = len(result.files) > 1
    types = ", ".join(file.label for file in result.files) or result.to
    form = f"GGUF ({result.architecture}, {types})" if result.architecture else f"compressed-tensors ({types})"
    yield wrote(result.output, f"{form}, {whole_size(result.size)}", dry_run=result.dry_run)
    rows = [
        *(fit_facts(result.fit) if result.dry_run or not is_ladder else ()),
        *(() if is_ladder else _one_model(result)),
        ("beside them" if is_ladder else "beside it", ", ".join(filter(None, (result.mmproj, result.imatrix)))),
        ("dropped", names(result.dropped)),
        ("stops at", " ".join(result.stop_tokens)),
        ("chat template", "the model's own" if result.has_chat_template else "none"),
    ]
    yield facts(rows)
    yield from _ladder(result.files) if is_ladder else fit_tables(result.fit)
    if not result.dry_run:
        output = os.path.join(result.output, result.files[0].file) if is_ladder else result.output  # noqa: PTH118
        yield next_step("compare", result.model, output)


def _one_model(result: QuantizeResult) -> Iterator[tuple[str, str | None]]:
    for file in result.files:
        yield "file", f"{_name(file)}, {wording.size(file.size)}"
    types = Counter(tensor.type for tensor in (*result.tensors, *result.unquantized))
    counts = ", ".join(f"{count:,} {name}" for name, count in types.most_common())
    yield "tensors", f"{counts}; {result.bits_per_weight:.2f} bits a weight"
    yield "weight error", _errors(result)


def _errors(result: QuantizeResult) -> str | None:
    if not result.error:
        return None if result.dry_run else "none"
    worst = max(result.tensors, key=lambda tensor: tensor.error or 0)
    return f"{wording.percent(result.error)}; worst {wording.percent(worst.error or 0)} ({worst.name})"


def _ladder(files: Sequence[QuantizedFile]) -> Iterator[RenderableType]:
    rows = list(map(_figures, files))
    yield ""
    yield table(["", *rows[0]], ([_name(file), *row.values()] for file, row in zip(files, rows, strict=True)))
    fits = {file.label: file.fit for file in files if file.fit and file.fit.steps}
    by_file = [[[f"{label} on {text}", *cells] for text, *cells in details_of(fit)] for label, fit in fits.items()]
    if by_file:
        headings = ["Held out", "passages", measure_of(fits[files[0].label]), *DETAILS]
        yield ""
        yield table(headings, (row for of_file in by_file for row in of_file))


def _figures(file: QuantizedFile) -> dict[str, str]:
    figures = {"size": wording.size(file.size), "bits a weight": f"{file.bits_per_weight:.2f}"}
    if (fit := file.fit) and fit.steps:
        agreement = top1_agreement(fit)
        figures[measure_of(fit)] = divergence_in_words(fit.final.divergence or 0)
        figures["without the fit"] = divergence_in_words(fit.steps[0].divergence or 0)
        return figures if agreement is None else figures | {"top-1": f"{agreement:.1%}"}
    return figures if file.error is None else figures | {"weight error": wording.percent(file.error)}


def _name(file: QuantizedFile) -> str:
    return f"{file.file} and {len(file.parts) - 1} more" if file.parts[1:] else file.file
