"""`--like`: learning how a family's tensors become GGUF's, by comparing their values with those of an existing GGUF.

Each of the template's rows is looked for among the rows of the same layer's tensors. What that suggests is accepted
only if it reproduces the whole tensor.
"""

import math
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.gguf import GgufModel
from regraft.encoding.encoders import ENCODERS
from regraft.engine.job import Job
from regraft.errors import refuse_if
from regraft.exporting.export import TIED
from regraft.exporting.gguf import mixes
from regraft.exporting.gguf.header import unlike_header
from regraft.exporting.gguf.mapping import (
    GgufMapping,
    declared_mapping,
    family_of,
    is_tied_copy,
    reason_to_drop,
    reasons_to_drop,
    text_config,
    with_true_context,
)
from regraft.exporting.gguf.mxfp4 import MXFP4
from regraft.formats.gguf import families
from regraft.formats.gguf.families import EMBEDDING, HEAD, ROPE_TABLES
from regraft.formats.gguf.file import ARCHITECTURE, FLOAT_TYPES, Metadata
from regraft.formats.gguf.routes import Function, Route, indexes_of, order
from regraft.models import roles
from regraft.tensors.arrays import Singles, read_singles, transposed
from regraft.tensors.names import layer_of, owner_of
from regraft.tensors.reader import Reader
from regraft.tensors.spec import Spec
from regraft.tensors.value import Value
from regraft.workspace import Workspace

_DRIFT = 0.3
"""How far a fine-tune may be from the template, beyond the type's error, when its base is not at hand."""
_SKETCH, _SEARCHED_ROWS, _USUAL_STEPS = 96, 256, 8
_NAMED = tuple[tuple[str, Value], ...]


def mapping_like(work: Workspace, model: Checkpoint, base: Checkpoint | None, template: GgufModel) -> GgufMapping:
    """`base` is the model that the template was made from, if it is known. Otherwise the model must be near that."""
    reference, drift = base or model, 0 if base else _DRIFT
    summary = f"{template.label} is not a GGUF of {reference.label} that regraft can follow"
    family = family_of(model)
    is_declared = family is not None and family.architecture == template.architecture
    if is_declared:
        mapping = declared_mapping(work, model)
        routes = {name: route for name, route in mapping.routes.items() if name != HEAD or name in template.types}
        template = template.in_layout(routes)
    else:
        routes = _learned_routes(work, reference, template, drift)
        mapping = _mapping_by(work, model, template, routes)
    tensors = {name: value for name, value in template.tensors.items() if name not in ROPE_TABLES}
    comparable = {
        name: route.convert(reference.tensors)
        for name, route in routes.items()
        if name in tensors and route.shape == tensors[name].spec.shape and route.fits(reference.tensors)
    }
    jobs = {name: Job(_distance, (value, tensors[name]), value.spec.nbytes) for name, value in comparable.items()}
    distances = work.runner.run_keyed("Checking the mapping", jobs)
    excess = {name: distance - _tolerance(template.types[name].name) for name, distance in distances.items()}
    # A tied head that the template stores again is the embedding, and is checked as that.
    spare = {name: value for name, value in tensors.items() if name not in routes and name.endswith(".bias")}
    needless = {*reasons_to_drop(work, spare, len(tensors)), *({HEAD} - routes.keys() if is_declared else ())}
    if is_declared:  # Either may be without the draft head, which changes nothing that the model computes.
        depth = min(_depth_in(mapping.fields), _depth_in(template.fields))
        needless |= {name for name in {**tensors, **routes} if reason_to_drop(name, depth)}
    expected = [name for name in {**tensors, **routes} if name not in needless]
    if wrong := [name for name in expected if not excess.get(name, math.inf) <= drift]:
        remedy = (
            "Use a GGUF of that very model." if base else "If it is a GGUF of the model's base, name that with --base."
        )
        refuse_if([f"No mapping reproduces {wording.listing(wrong, 3)}. {remedy}"], summary)
    if not is_declared:
        refuse_if([*_unfollowed(model, mapping), *unlike_header(work, model, base, template)], summary)
        if max(excess.values()) > 0:
            distance = wording.percent(max(distances.values()))
            work.notes.append(f"Matched {model.label} to {template.label}, from which it is up to {distance} away.")
    return mapping


def types_like(
    work: Workspace, template: GgufModel, routes: Mapping[str, Route], mxfp4: Container[str]
) -> dict[str, str]:
    """The template's own types, or where regraft cannot write one, the narrowest that has as many bits."""
    types, replaced, template = {}, {}, template.in_layout(routes)
    for name, route in routes.items():
        usual = (
            "F32"
            if mixes.stays_single(name, route.shape)
            else mixes.fitting(template.types[EMBEDDING].name, route.width)
        )
        types[name] = kind = template.types[name].name if name in template.types else usual
        if kind not in ENCODERS and kind not in FLOAT_TYPES and not (kind == MXFP4 and name in mxfp4):
            fitting = [other for other in (*reversed(ENCODERS), "F16") if mixes.fitting(other, route.width) == other]
            wide_enough = [other for other in fitting if mixes.bits_of(other) >= mixes.bits_of(kind)]
            types[name] = replaced[kind] = min(wide_enough, key=mixes.bits_of, default="F32")
    if replaced:
        pairs = ", ".join(f"{new} for {old}" for old, new in replaced.items())
        work.notes.append(f"regraft does not write all the types of {template.label}, so it used {pairs}.")
    return types


def _depth_in(fields: Metadata) -> int:
    """The blocks before the draft head."""
    header = families.header_of(fields)
    return int(header.get("block_count", 1 << 30) - header.get("nextn_predict_layers", 0))


def _tolerance(type_name: str) -> float:
    """About twice the relative error of a type, and at least that of bfloat16."""
    return min(max(6 * 2 ** -mixes.bits_of(type_name), 5e-3), 0.7)


def _mapping_by(work: Workspace, model: Checkpoint, template: GgufModel, routes: dict[str, Route]) -> GgufMapping:
    used = {source for route in routes.values() for source in route.sources}
    depth = 1 + max((place.layer for name in template.types if (place := layer_of(name))), default=0)
    stated = families.with_usual_names(text_config(model)).get("num_hidden_layers")
    depth = max(depth, stated) if type(stated) is int else depth
    dropped = reasons_to_drop(work, {name: value for name, value in model.tensors.items() if name not in used}, depth)
    named = {table.role: table.name for table in roles.token_tables(model)}
    has_spare_head = named.keys() >= {"head", "embedding"} and named["head"] not in used
    if has_spare_head and is_tied_copy(work, model.tensors[named["head"]], model.tensors[named["embedding"]]):
        dropped[named["head"]] = TIED
    fields = {key: value for key, value in template.fields.items() if key.startswith(f"{template.architecture}.")}
    tables = {
        name: template.stored[name]
        for name in ROPE_TABLES
        if name in template.types and template.types[name].name == "F32"
    }
    config = families.with_usual_names(text_config(model))
    if fields.get(f"{template.architecture}.attention.sliding_window"):
        config["sliding_window"] = None
    fields, notes = with_true_context({ARCHITECTURE: template.architecture} | fields, config)
    return GgufMapping(fields, routes, tables, dropped, notes)


def _unfollowed(model: Checkpoint, mapping: GgufMapping) -> Iterator[str]:
    """What a GGUF with the template's tensors would lose of the model."""
    routes = mapping.routes.values()
    if unlike := [source for route in routes if not route.fits(model.tensors) for source in route.sources]:
        yield f"{model.label} lacks {wording.listing(unlike, 3)}, or has other shapes there."
    taken: dict[str, NDArray[np.bool_]] = {}
    for route in routes:
        first = 0
        for source, shape in route.sources.items():
            rows = taken.setdefault(source, np.zeros(math.prod(shape) // route.width, bool))
            indexes = np.arange(len(rows)) if route.rows is None else indexes_of(route.rows) - first
            rows[indexes[(indexes >= 0) & (indexes < len(rows))]] = True
            first += len(rows)
    if lost := [name for name in model.tensors if name not in mapping.dropped and not np.all(taken.get(name, False))]:
        yield f"It has no place for all of {wording.listing(lost, 3)}."
    if EMBEDDING not in mapping.routes:
        yield "It has no token embedding."


def _learned_routes(work: Workspace, reference: Checkpoint, template: GgufModel, drift: float) -> dict[str, Route]:
    """A tensor that nothing explains has no route."""

    def by_layer(tensors: Mapping[str, Value]) -> dict[int | None, _NAMED]:
        layers: dict[int | None, _NAMED] = {}
        for name, value in tensors.items():
            layer = place.layer if (place := layer_of(name)) else None
            layers[layer] = (*layers.get(layer, ()), (name, value))
        return layers

    usable = {
        name: value
        for name, value in reference.tensors.items()
        if value.spec.is_float and value.spec.numel and not reason_to_drop(name, 1 << 30)
    }
    sources, targets = (
        by_layer(usable),
        by_layer({name: value for name, value in template.tensors.items() if name not in ROPE_TABLES}),
    )
    hints = _names_by_table(template.architecture, len(targets), usable)
    jobs = []
    for layer, wanted in targets.items():
        described = tuple(
            _Wanted(name, value, _tolerance(template.types[name].name) + drift, hints.get(name))
            for name, value in wanted
        )
        offered = sources.get(layer, ())
        sketches = (
            16 * _SKETCH * sum(value.spec.numel // value.spec.shape[-1] for _, value in offered if value.spec.shape)
        )
        jobs.append(Job(_learn_layer, (described, offered), sum(value.spec.nbytes for _, value in wanted), sketches))
    learned = {
        name: route for routes in work.runner.run("Learning the mapping", jobs) for name, route in routes.items()
    }
    return {name: learned[name] for name in template.types if name in learned}


def _names_by_table(architecture: str, depth: int, sources: Mapping[str, Value]) -> dict[str, str]:
    """The source that the `gguf` package's table of names suggests for each tensor. It only breaks ties."""
    known = {name: key for key, name in gguf.MODEL_ARCH_NAMES.items() if key in gguf.MODEL_TENSORS}
    if architecture not in known:
        return {}
    table = gguf.get_tensor_name_map(known[architecture], depth)
    hints = {}
    for source in sources:
        plain = source.replace("language_model.", "")
        for spelling in (plain, f"model.{plain}", f"transformer.{plain}"):
            if name := table.get_name(spelling, try_suffixes=(".weight", ".bias")):
                hints[name] = source
    return hints


@dataclass(frozen=True)
class _Wanted:
    name: str
    value: Value
    tolerance: float
    hint: str | None


def _learn_layer(reader: Reader, wanted: tuple[_Wanted, ...], offered: _NAMED) -> dict[str, Route]:
    sources, routes = dict(offered), dict[str, Route]()
    for target in sorted(wanted, key=lambda target: -len(target.value.spec.shape)):  # Vectors follow their matrices.
        route = _whole_source(reader, target, sources, routes)
        if route is None and len(target.value.spec.shape) > 1:
            route = _by_rows(reader, target, sources) or _by_columns(reader, target, sources)
        if route:
            routes[target.name] = route
    return routes


def _whole_source(
    reader: Reader, target: _Wanted, sources: Mapping[str, Value], learned: Mapping[str, Route]
) -> Route | None:
    """The closest of the tensors that have its size, under each function and each order that the layer has shown."""
    shape = target.value.spec.shape
    weight = learned.get(f"{owner_of(target.name)}.weight") if target.name.endswith(".bias") else None
    if weight and all(f"{owner_of(source)}.bias" in sources for source in weight.sources):
        biases = {name: sources[name].spec.shape for name in (f"{owner_of(source)}.bias" for source in weight.sources)}
        route = Route(biases, shape, rows=weight.rows)
        if len(shape) == 1 and shape[0] == math.prod(weight.shape[:-1]):
            return route
    orders = (
        [
            None,
            *{
                route.rows: None
                for route in learned.values()
                if route.rows and sorted(indexes_of(route.rows)) == list(range(shape[0]))
            },
        ]
        if len(shape) == 1
        else [None]
    )
    candidates = [
        Route({name: value.spec.shape}, shape, is_transposed, rows, function=function)
        for name, value in sources.items()
        for is_transposed in (False, True)[: min(len(value.spec.shape), 2) or 1]
        if _squeezed((transposed(value) if is_transposed else value).spec.shape) == _squeezed(shape)
        for rows in orders
        for function in Function
    ]
    distances = [_distance(reader, route.convert(sources), target.value, target.tolerance) for route in candidates]
    best = min(distances, default=math.inf)
    close = [
        route
        for route, distance in zip(candidates, distances, strict=True)
        if distance <= min(2 * best + 1e-6, target.tolerance)
    ]
    named = [route for route in close if target.hint in route.sources]
    if not named and len({name for route in close for name in route.sources}) != 1:
        return None  # Equal tensors in the base may have parted in the fine-tune.
    return min(named or close, key=lambda route: distances[candidates.index(route)])


def _by_rows(reader: Reader, target: _Wanted, sources: Mapping[str, Value]) -> Route | None:
    shape = target.value.spec.shape
    for is_transposed in (False, True):
        matrices = {
            name: transposed(value) if is_transposed else value
            for name, value in sources.items()
            if len(value.spec.shape) > 1
        }
        fitting = {name: value for name, value in matrices.items() if value.spec.shape[-1] == shape[-1]}
        if not fitting:
            continue
        sketches = [_sketch(reader, value) for value in fitting.values()]
        picks = _nearest_rows(_sketch(reader, target.value), np.concatenate(sketches), target.tolerance)
        if picks is None:
            continue
        sizes = np.array([len(sketch) for sketch in sketches])
        starts = np.cumsum(sizes) - sizes
        owners = np.searchsorted(starts, picks, side="right") - 1
        used = list(dict.fromkeys(owners.tolist()))
        moved = np.zeros_like(starts)
        moved[used] = np.cumsum(sizes[used]) - sizes[used]
        rows, names = picks - starts[owners] + moved[owners], list(fitting)
        is_whole = np.array_equal(rows, np.arange(sizes[used].sum()))
        shapes = {names[index]: sources[names[index]].spec.shape for index in used}
        return Route(shapes, shape, is_transposed, None if is_whole else order(rows))
    return None


def _by_columns(reader: Reader, target: _Wanted, sources: Mapping[str, Value]) -> Route | None:
    shape = target.value.spec.shape
    for name, value in sources.items():
        if len(shape) == 2 and value.spec.shape == shape:
            wanted, offered = (_sketch(reader, transposed(side)) for side in (target.value, value))
            picks = _nearest_rows(wanted, offered, target.tolerance)
            if picks is not None:
                return Route({name: shape}, shape, columns=order(picks))
    return None


def _sketch(reader: Reader, value: Value) -> Singles:
    """Each row in a few random dimensions, which keep its distances from other rows."""

    def compute() -> Singles:
        width = value.spec.shape[-1]
        directions = np.random.default_rng(width).standard_normal((width, _SKETCH), np.float32)
        blocks = Spec("float32", (value.spec.numel // width, width)).blocks()
        return np.concatenate([read_singles(reader, value, block).reshape(-1, width) @ directions for block in blocks])

    return reader.once((_sketch, value), compute)


def _nearest_rows(wanted: Singles, offered: Singles, tolerance: float) -> NDArray[Any] | None:
    """A different offered row for each wanted one, if that brings them within the tolerance."""
    picks, done = np.empty(len(wanted), np.int64), 0
    lengths, allowed = np.square(offered).sum(axis=1), (1.5 * tolerance) ** 2
    while done < len(wanted):
        rows = wanted[done : done + min(_SEARCHED_ROWS, max((1 << 24) // len(offered), 1))]
        nearest = (lengths - 2 * rows @ offered.T).argmin(axis=1)
        if np.square(offered[nearest] - rows).sum() > allowed * np.square(rows).sum():
            return None
        picks[done : done + len(rows)] = nearest
        done += len(rows)
        # Rows mostly come in long runs, as a stack's experts do, and following one is far quicker than searching.
        following = offered[nearest[-1] + 1 :][: min(len(wanted) - done, 16 * _SEARCHED_ROWS)]
        rows = wanted[done : done + len(following)]
        misses = np.square(following - rows).sum(axis=1)
        worst = 4 * np.square(offered[nearest] - wanted[done - len(nearest) : done]).sum(axis=1).mean()
        run = int(np.argmin(np.append(misses <= worst, False)))
        picks[done : done + run] = nearest[-1] + 1 + np.arange(run)
        done += run
    for direction in (1, -1):
        _follow_pattern(wanted[::direction], offered, picks[::direction])
    return picks if len(np.unique(picks)) == len(picks) else None


def _follow_pattern(wanted: Singles, offered: Singles, picks: NDArray[Any]) -> None:
    """Correct the picks that rounding left to chance: dead rows all become zeros, and faint or twin rows look alike.

    Converters move rows in regular steps. So a pick that breaks the pattern gives way to one that keeps it, if that is
    about as near.
    """
    steps, counts = np.unique(np.diff(picks), return_counts=True)
    usual = [int(steps[index]) for index in np.argsort(-counts)[:_USUAL_STEPS] if counts[index] > 1 and steps[index]]
    misses = np.square(offered[picks] - wanted).sum(axis=1)
    allowed = 2 * misses + misses.mean()
    for row in np.flatnonzero(~np.isin(np.diff(picks), usual)) + 1:
        while row < len(picks) and picks[row] - picks[row - 1] not in usual:
            others = (pick for step in usual if 0 <= (pick := picks[row - 1] + step) < len(offered))
            near = (pick for pick in others if np.square(offered[pick] - wanted[row]).sum() <= allowed[row])
            if (better := next(near, None)) is None:
                break
            picks[row], row = better, row + 1


def _distance(reader: Reader, ours: Value, theirs: Value, limit: float = math.inf) -> float:
    """The norm of the difference over that of `theirs`. It gives up once the blocks so far are far beyond the limit."""
    error = energy = 0.0
    for block in theirs.spec.blocks():
        wanted = read_singles(reader, theirs, block)
        with np.errstate(all="ignore"):
            error += float(np.square(read_singles(reader, ours, block) - wanted).sum(dtype=np.float64))
        energy += float(np.square(wanted).sum(dtype=np.float64))
        if error > 4 * limit**2 * energy:
            return math.inf
    return math.sqrt(error / max(energy, 1e-30))


def _squeezed(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]
