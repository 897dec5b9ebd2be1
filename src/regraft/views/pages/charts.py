"""The geometry of the pictures. The template turns it into SVG, in units that suit a phone's width."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Literal

WIDTH, HEIGHT = 360, 230
LEFT, RIGHT, TOP, BOTTOM = 50, 348, 10, 192
_STRIP, _LABEL_LETTERS = 28, 54
_FAINTEST = 0.12

Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    name: str
    """For the legend. Series of one name share a colour."""
    points: Sequence[Point]
    mark: Literal["line", "faint", "dots", "joined", "rule", "steps"] = "line"
    labels: Sequence[str] = ()
    """One for each point, to write beside it."""


@dataclass(frozen=True)
class Axis:
    title: str
    form: Callable[[float], str] = lambda value: f"{value:,.5g}"  # A longer label would run into the axis's name.
    is_log: bool = False
    is_whole: bool = False
    covers: tuple[float, ...] = ()
    names: Sequence[str] = ()
    """For an axis of categories, at 0, 1, ..."""

    def takes(self, value: float) -> bool:
        return math.isfinite(value) and abs(value) < 1e100 and (value > 1e-100 or not self.is_log)


SHARE = Axis("", lambda share: f"{share:.0%}", covers=(0, 1))


@dataclass(frozen=True)
class Plot:
    title: str
    caption: str
    axes: tuple[str, str]
    ticks: tuple[list[tuple[float, str]], list[tuple[float, str]]]
    series: list[Series]
    """In the picture's own units."""
    legend: list[str]
    kind: str = "plot"


@dataclass(frozen=True)
class Strip:
    name: str
    top: float
    cells: list[tuple[float, float, str]]
    """Each one's left edge, opacity and tooltip."""


@dataclass(frozen=True)
class Heatmap:
    title: str
    caption: str
    strips: list[Strip]
    cell: float
    height: float
    layers: int
    kind: str = "heatmap"


@dataclass(frozen=True)
class Highlights:
    """Lines of text whose pieces are shaded, from 0 to 1."""

    title: str
    caption: str = ""
    lines: list[tuple[str, list[tuple[str, float]]]] = field(default_factory=list)
    kind: str = "highlights"


@dataclass(frozen=True)
class Bar:
    name: str
    value: float
    is_ours: bool = True
    """Whether it is what the page is about. The others are there to compare it with, and are grey."""


@dataclass(frozen=True)
class Bars:
    """These are set as text is, so that a long name wraps."""

    title: str
    caption: str
    groups: list[tuple[str, list[tuple[Bar, float, str]]]]
    """Each one's heading, and its bars with their lengths from 0 to 1 and their figures."""
    kind: str = "bars"


@dataclass(frozen=True)
class Column:
    name: str
    before: str
    marked: str = ""
    after: str = ""


@dataclass(frozen=True)
class SideBySide:
    """Texts in columns, under what each row of them answers."""

    title: str
    caption: str
    rows: list[tuple[str, list[Column]]]
    kind: str = "side_by_side"


Picture = Plot | Heatmap | Highlights | Bars | SideBySide


def plot(title: str, caption: str, x: Axis, y: Axis, series: Iterable[Series]) -> list[Picture]:
    """Nothing, if there is nothing to draw."""
    kept = [_drawable(one, x, y) for one in series]
    if not any(one.points for one in kept if one.mark != "rule"):
        return []
    points = [point for one in kept for point in one.points]
    to_x, x_ticks = _scale(x, [point[0] for point in points], LEFT, RIGHT)
    to_y, y_ticks = _scale(y, [point[1] for point in points], BOTTOM, TOP)
    placed = [replace(one, points=[(to_x(a), to_y(b)) for a, b in one.points]) for one in kept if one.points]
    legend = list(dict.fromkeys(one.name for one in placed if one.mark != "rule"))
    return [Plot(title, caption, (x.title, y.title), (x_ticks, y_ticks), placed, legend)]


def bars(
    title: str,
    caption: str,
    groups: Sequence[tuple[str, Sequence[Bar]]],
    form: Callable[[float], str],
    *,
    full: float | None = None,
) -> list[Picture]:
    """`full` is the value that fills the width, by default the largest."""
    kept = [(heading, [bar for bar in group if math.isfinite(bar.value)]) for heading, group in groups]
    if not (sizes := [abs(bar.value) for _, group in kept for bar in group]):
        return []
    most = full or max(sizes) or 1
    drawn = [
        (heading, [(bar, round(min(abs(bar.value) / most, 1), 3), form(bar.value)) for bar in group])
        for heading, group in kept
        if group
    ]
    return [Bars(title, caption, drawn)]


def heatmap(title: str, values: Mapping[str, Mapping[int, float]], form: Callable[[float], str]) -> list[Picture]:
    """A strip for each module, with a cell for each layer. The shades are on a log scale."""
    sizes = [value for row in values.values() for value in row.values() if 0 < value < math.inf]
    if not sizes:
        return []
    low, high = math.log(min(sizes)), math.log(max(sizes))
    layers = max(layer for row in values.values() for layer in row) + 1

    def shade(value: float) -> float:
        if not 0 < value < math.inf:
            return 0
        return round(_FAINTEST + (1 - _FAINTEST) * ((math.log(value) - low) / (high - low) if high > low else 1), 2)

    strips = [
        Strip(
            name if len(name) <= _LABEL_LETTERS else f"…{name[-_LABEL_LETTERS:]}",
            place * _STRIP,
            [(round(at * WIDTH / layers, 2), shade(value), f"layer {at}: {form(value)}") for at, value in row.items()],
        )
        for place, (name, row) in enumerate(values.items())
    ]
    caption = f"From {form(min(sizes))} (faint) to {form(max(sizes))} (full), on a log scale. An empty cell is zero."
    return [Heatmap(title, caption, strips, round(WIDTH / layers, 2), len(strips) * _STRIP + 14, layers)]


def _drawable(series: Series, x: Axis, y: Axis) -> Series:
    taken = [x.takes(a) and y.takes(b) for a, b in series.points]
    return replace(series, points=list(compress(series.points, taken)), labels=list(compress(series.labels, taken)))


def _scale(
    axis: Axis, values: list[float], start: float, end: float
) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    """From a value to its place between `start` and `end`, and each tick's place and label."""
    along: Callable[[float], float] = math.log10 if axis.is_log else float
    marks: Sequence[float] = range(len(axis.names))
    low, high, labels = -0.5, len(axis.names) - 0.5, axis.names
    if not axis.names:
        marks = _marks(axis, *(along(pick([*values, *axis.covers])) for pick in (min, max)))
        low, high, labels = marks[0], marks[-1], [axis.form(10**mark if axis.is_log else mark) for mark in marks]

    def place(position: float) -> float:
        return round(start + (end - start) * (position - low) / (high - low), 1)

    return lambda value: place(along(value)), list(zip(map(place, marks), labels, strict=True))


def _marks(axis: Axis, low: float, high: float) -> list[float]:
    """About five round positions that cover the range."""
    if axis.is_log and 1e-9 < high - low < 2:  # Too narrow for whole decades.
        decades = range(math.floor(low), math.ceil(high) + 1)
        marks = [decade + math.log10(multiple) for decade in decades for multiple in (1, 2, 5)]
        first, last = max(mark for mark in marks if mark <= low), min(mark for mark in marks if mark >= high)
        return [mark for mark in marks if first <= mark <= last]
    reach = high - low if high - low > 1e-9 * abs(high) else abs(high) / 10 or 1
    power = 10 ** math.floor(math.log10(reach / 5))
    step = next(power * multiple for multiple in (1, 2, 5, 10) if power * multiple >= reach / 5)
    step = max(step, 1) if axis.is_whole or axis.is_log else step
    first = math.floor(low / step + 1e-9)
    return [number * step for number in range(first, max(math.ceil(high / step - 1e-9), first + 1) + 1)]
