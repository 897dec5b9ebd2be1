"""Pictures of weights: how they changed, and how a merge mixed them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from regraft import wording
from regraft.checks.results import TensorChange
from regraft.lora.results import ModuleFit
from regraft.merging.results import MergeResult
from regraft.tensors.names import layers_of
from regraft.views.pages.charts import Axis, Bar, Picture, Point, Series, bars, heatmap, plot
from regraft.views.text import short_names

_MOST_CURVES, _MOST_STRIPS = 200, 40
_SLERP = "slerp"
"""Its `t` is the weight of the model that is not the base. In other methods that name is a threshold."""


def by_layer(title: str, values: Mapping[str, float]) -> list[Picture]:
    rows: dict[str, dict[int, float]] = defaultdict(dict)
    for name, place in layers_of(values).items():
        row = rows[wording.without_indexes(name).removesuffix(".weight").rstrip(".")]
        row[place.layer] = max(row.get(place.layer, 0), values[name])  # Of several experts, the largest.
    changed = {name: row for name, row in rows.items() if any(row.values())}
    return heatmap(title, dict(list(changed.items())[:_MOST_STRIPS]), wording.percent)


def spectra(matrices: Sequence[TensorChange | ModuleFit]) -> list[Picture]:
    curves = [
        [(place, value / matrix.noise_edge) for place, value in enumerate(matrix.singular_values, 1)]
        for matrix in matrices
        if matrix.noise_edge and matrix.singular_values
    ]
    shown = curves[:: len(curves) // _MOST_CURVES + 1]
    return plot(
        "Singular values against the noise floor",
        f"One line for each of {len(shown):,} changed matrices. A LoRA drops to the dashed floor at its rank.",
        Axis("singular value", is_whole=True),
        Axis("times the rounding noise", _briefly, is_log=True),
        [
            *(Series("a matrix", curve, "faint" if len(shown) > 8 else "line") for curve in shown),
            Series("", [(0, 1), (max(map(len, shown), default=1), 1)], "rule"),
        ],
    )


def varying_parameters(result: MergeResult) -> Iterator[Picture]:
    layers = layers_of([tensor.name for tensor in result.tensors])
    origins = layers_of([source.tensor for tensor in result.tensors for source in tensor.sources])
    curves: dict[str, dict[tuple[str, str], list[Point]]] = defaultdict(lambda: defaultdict(list))
    for plan in (tensor for tensor in result.tensors if tensor.name in layers):
        layer, kind = layers[plan.name].layer, wording.without_indexes(plan.name)
        for source in plan.sources:
            origin = {"source layer": origins[source.tensor].layer} if source.tensor in origins else {}
            for name, value in (source.parameters | origin).items():
                curves[name][source.model, kind].append((layer, value))
        for name, value in plan.parameters.items():
            curves[name][kind.partition("*.")[2].partition(".")[0], kind].append((layer, value))
    for name, by_label in curves.items():
        points = [point for curve in by_label.values() for point in curve]
        is_restacked = name == "source layer"
        if all(a == b for a, b in points) if is_restacked else _is_flat(by_label, result.models):
            continue
        distinct = dict.fromkeys((label, tuple(curve)) for (label, _), curve in by_label.items())
        if len({curve for _, curve in distinct}) == 1:  # They would hide one another.
            distinct = {("all", next(iter(distinct))[1]): None}
        series = [Series(label, curve, "dots" if is_restacked else "joined") for label, curve in distinct]
        caption = f"At 0 a layer is that of {result.base}." if result.method == _SLERP and name == "t" else ""
        y = Axis(name, is_whole=is_restacked, covers=(0,))
        yield from plot(f"The {name} of each layer", caption, Axis("layer", is_whole=True), y, series[:_MOST_CURVES])


def constant_weights(result: MergeResult) -> list[Picture]:
    """Nothing, if a model's weight differs from one tensor to another."""
    weights: dict[str, set[float]] = defaultdict(set)
    for plan in (plan for plan in result.tensors if plan.action == "merged"):
        for source in filter(None, (plan.base, *plan.sources)):
            if result.method == _SLERP and "t" in plan.parameters:
                t = plan.parameters["t"]
                weights[source.model].add(1 - t if source.model == result.base else t)
            elif "weight" in source.parameters:
                weights[source.model].add(source.parameters["weight"])
    if any(len(own) > 1 for own in weights.values()):
        return []
    rows = [Bar(name, weight) for name, (weight,) in zip(short_names(list(weights)), weights.values(), strict=True)]
    full = max([1, *(abs(row.value) for row in rows)])
    return bars("The weight of each model", "It is the same in every layer.", [("", rows)], "{:.3g}".format, full=full)


def _briefly(value: float) -> str:
    """A longer label would run into the axis's name."""
    for unit, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= unit:
            return f"{value / unit:.4g}{suffix}"
    return f"{value:.3g}"


def _is_flat(curves: Mapping[tuple[str, str], list[Point]], models: Sequence[str]) -> bool:
    """Whether each model has one value throughout. A shared parameter's curves go by module, and must all agree."""
    values: dict[str, set[float]] = defaultdict(set)
    for (label, _), curve in curves.items():
        values[label if label in models else ""] |= {value for _, value in curve}
    return all(len(own) == 1 for own in values.values())
