"""The result of `quantize`, for the terminal."""

from collections import Counter
from collections.abc import Iterator

from rich.console import RenderableType

from regraft import wording
from regraft.quantizing.results import QuantizeResult
from regraft.views.fits import fit_facts, fit_tables
from regraft.views.text import facts, names, next_step, wrote


def show_quantize(result: QuantizeResult) -> Iterator[RenderableType]:
    form = f"GGUF ({result.architecture}, {result.to})" if result.architecture else f"compressed-tensors ({result.to})"
    yield wrote(result.output, f"{wording.size(result.size)} of {form}", dry_run=result.dry_run)
    types = Counter(tensor.type for tensor in (*result.tensors, *result.unquantized))
    counts = ", ".join(f"{count:,} {name}" for name, count in types.most_common())
    rows = [
        *fit_facts(result.fit),
        ("tensors", f"{counts}; {result.bits_per_weight:.2f} bits a weight"),
        ("weight error", _errors(result)),
        ("dropped", names(result.dropped)),
        ("stops at", " ".join(result.stop_tokens)),
        ("chat template", "the model's own" if result.has_chat_template else "none"),
    ]
    yield facts(rows)
    yield from fit_tables(result.fit)
    if not result.dry_run:
        yield next_step("compare", result.model, result.output)


def _errors(result: QuantizeResult) -> str | None:
    if not result.error:
        return None if result.dry_run else "none"
    worst = max(result.tensors, key=lambda tensor: tensor.error or 0)
    return f"{wording.percent(result.error)}; worst {wording.percent(worst.error or 0)} ({worst.name})"
