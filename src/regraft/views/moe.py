"""The result of `moe`, for the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType

from regraft import wording
from regraft.merging.moe.results import MoeResult
from regraft.views.fits import fit_facts, fit_tables
from regraft.views.text import facts, next_step, weights_files, wrote

_SHARED_LAYERS = {
    "base": "the base's",
    "mean": "the mean of the experts'",
    "fitted": "the mean of the experts', with attention fitted",
}


def show_moe(result: MoeResult) -> Iterator[RenderableType]:
    yield wrote(result.output, weights_files(result.size, result.dtype, result.shards), dry_run=result.dry_run)
    experts = (f"{expert.model} (shared)" if expert.is_shared else expert.model for expert in result.experts)
    yield facts(
        [
            *fit_facts(result.fit),
            ("class", result.architecture),
            ("base", result.base),
            ("experts", "\n".join(experts)),
            ("routers", f"{result.gate_mode}, with {wording.count(result.experts_per_token, 'expert')} for each token"),
            (
                "first choice",
                ", ".join(f"{one.model} {one.routed:.0%}" for one in result.experts if one.routed is not None),
            ),
            ("other layers", None if result.dry_run else _SHARED_LAYERS[result.shared_layers]),
        ]
    )
    yield from fit_tables(result.fit)
    if not result.dry_run:
        yield next_step("compare", result.experts[0].model, result.output)
