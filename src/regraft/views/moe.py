"""The result of `moe`, for the terminal."""

from collections.abc import Iterator

from rich.console import RenderableType

from regraft import wording
from regraft.merging.moe.results import MoeResult
from regraft.views.text import facts, next_step, table, weights_files, wrote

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
            ("class", result.architecture),
            ("base", result.base),
            ("experts", "\n".join(experts)),
            ("routers", f"{result.gate_mode}, with {wording.count(result.experts_per_token, 'expert')} for each token"),
            ("other layers", None if result.dry_run else _SHARED_LAYERS[result.shared_layers]),
        ]
    )
    if fits := [(expert.model, expert.fit) for expert in result.experts if expert.fit]:
        yield ""
        yield table(
            ["on held-out text", "examples", "routed to it", "KL", "exact answers", "dense model's"],
            (
                [
                    model,
                    str(fit.held_out),
                    _share(fit.routed),
                    f"{fit.kl:.2g}",
                    _share(fit.exact),
                    _share(fit.dense_exact),
                ]
                for model, fit in fits
            ),
        )
    if not result.dry_run:
        yield next_step("compare", result.experts[0].model, result.output)


def _share(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"
