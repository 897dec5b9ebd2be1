"""The results of inspect, diff, compare and verify, for the terminal."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.console import RenderableType

from regraft import wording
from regraft.checks.results import DiffResult, FieldChange, InspectResult, SideChanges, TensorChange, VerifyResult
from regraft.results import Estimate, Relation
from regraft.views.text import facts, labelled, next_step, span, table, text

_FIELDS_SHOWN = 8
_VALUE_WIDTH = 60


def show_inspect(result: InspectResult) -> Iterator[RenderableType]:
    what = "an adapter" if result.kind == "adapter" else result.architecture or "a model"
    yield text(f"{result.source}: {what}, {result.parameters:,} parameters", "bold")
    shares = [f"{name} ({wording.percent(n / result.parameters)})" for name, n in result.dtypes.items() if n]
    stored = sum(shard.size for shard in result.shards)
    rows = [
        ("tensors", f"{len(result.tensors):,}"),
        ("dtypes", ", ".join(shares if len(shares) > 1 else result.dtypes)),
        ("quantized", result.quantization),
        ("ties", result.tied_embedding and f"the head is tied to {result.tied_embedding}"),
        ("weights", f"{wording.size(stored)} in {wording.listing(shard.name for shard in result.shards)}"),
        ("side files", wording.listing(result.files, 10)),
    ]
    if adapter := result.adapter:
        settings, rank = adapter.settings, span(map(str, adapter.ranks)) if adapter.ranks else None
        options = [name for name in ("use_rslora", "use_dora", "lora_bias") if settings.get(name)]
        form, networks = adapter.format, None
        if adapter.format != "peft":
            form = ", ".join([form, *settings["kinds"]])
            networks = ", ".join(f"{network} ({count:,})" for network, count in settings["networks"].items())
        elif rank:
            rank += f", alpha {settings.get('lora_alpha', 8)}{' and per module' if 'alpha_pattern' in settings else ''}"
        rows += [
            ("format", form),
            ("base", adapter.base or settings.get("ss_base_model_version")),
            ("networks", networks),
            ("task", adapter.task_type),
            ("modules", f"{adapter.modules:,}: {wording.listing(adapter.targets, 10)}" if adapter.modules else None),
            ("rank", rank),
            ("options", ", ".join(options)),
            ("stored whole", wording.listing(adapter.whole_tensors)),
        ]
    yield facts(rows)
    groups = defaultdict(list)
    for tensor in result.tensors:
        groups[wording.without_indexes(tensor.name), tensor.shape, tensor.dtype].append(tensor)
    yield ""
    yield table(
        ("tensor", "count", "shape", "dtype", "size"),
        (
            (
                name if len(alike) > 1 else alike[0].name,
                str(len(alike)),
                _shape(shape),
                dtype,
                wording.size(alike[0].size * len(alike)),
            )
            for (name, shape, dtype), alike in groups.items()
        ),
    )
    yield ""
    if adapter:
        yield next_step("adapter", "check", adapter.base or "BASE", result.source)
    else:
        yield next_step("diff", "BASE", result.source)


def show_diff(result: DiffResult) -> Iterator[RenderableType]:
    yield text(f"{result.base} → {result.tuned}: {result.verdict}", "bold")
    counts = ", ".join(f"{number:,} {status}" for status, number in result.counts.items())
    yield facts([("tensors", counts), *side_facts(result.sides)])
    groups = defaultdict(list)
    for tensor in result.tensors:
        if tensor.status not in ("equal", "ignored"):
            groups[wording.without_indexes(tensor.name), tensor.status].append(tensor)
    if groups:
        yield ""
        yield table(
            ("tensor", "count", "status", "change", "rank"),
            (
                (name if len(alike) > 1 else alike[0].name, str(len(alike)), status, _change(alike), _rank(alike))
                for (name, status), alike in groups.items()
            ),
        )
    if "changed" in result.counts and result.relation is not Relation.OTHER_ARCHITECTURE:
        yield ""
        yield next_step("extract", result.base, result.tuned, "-o", "adapter")


def interval(estimate: Estimate, form: str, unit: str = "") -> str:
    """A single passage gives a point, which would pass for certainty."""
    reach = f" (95%: {estimate.low:{form}} to {estimate.high:{form}})" if estimate.low < estimate.high else ""
    return f"{estimate.value:{form}}{unit}{reach}"


def show_verify(result: VerifyResult) -> Iterator[RenderableType]:
    if not result.ok:
        verdict = "does not match its receipt" if result.made_by else "is not a consistent vec bank"
        yield text(f"{result.folder} {verdict}", "bold red")
        yield from (labelled("  fault", fault, "red") for fault in result.faults)
        return
    contents = f"{wording.count(result.files, 'file')}, {wording.size(result.size)}"
    if result.made_by:
        yield text(f"{result.folder} is whole: {contents}, as `regraft {result.made_by}` wrote them", "bold")
    if bank := result.bank:
        rows, directions = wording.count(bank.rows, "row"), wording.count(bank.directions, "direction")
        yield text(f"{result.folder} is a consistent vec bank: {rows} of width {bank.width:,}, {directions}", "bold")
    checked = set(result.inputs.values())
    yield facts(
        (role, f"{source} ({'matches' if role in checked else 'not checked'})")
        for role, source in result.recorded_inputs
    )
    if result.made_by:
        yield next_step("report", result.folder)


def side_facts(sides: SideChanges) -> list[tuple[str, str | None]]:
    return [
        ("config", _fields(sides.config)),
        ("generation", _fields(sides.generation_config)),
        ("tokenizer", "\n".join(sides.tokenizer)),
        ("chat template", "differs" if sides.chat_template else None),
        ("processor", ", ".join(f"{name} differs" for name in sides.processors)),
        ("settings", _fields(sides.settings)),
    ]


def _fields(changes: Sequence[FieldChange]) -> str:
    lines = [f"{change.field} {_value(change.base)} → {_value(change.tuned)}" for change in changes[:_FIELDS_SHOWN]]
    if rest := [change.field for change in changes[_FIELDS_SHOWN:]]:
        lines.append(f"and {wording.listing(rest)}")
    return "\n".join(lines)


def _value(value: object) -> str:
    shown = "unset" if value is None else json.dumps(value, ensure_ascii=False)
    return shown if len(shown) <= _VALUE_WIDTH else f"{shown[:_VALUE_WIDTH]}..."


def _shape(shape: Sequence[int] | None) -> str:
    return "×".join(map(str, shape or ())) or "scalar"


def _change(tensors: Sequence[TensorChange]) -> str:
    first = tensors[0]
    if first.status == "reshaped":
        return f"{_shape(first.base_shape)} → {_shape(first.tuned_shape)}"
    sizes = sorted(tensor.relative for tensor in tensors if tensor.relative is not None)
    return span(map(wording.percent, sizes)) if sizes else ""


def _rank(tensors: Sequence[TensorChange]) -> str:
    ranked = [tensor for tensor in tensors if tensor.singular_values]
    known = sorted(rank for tensor in ranked if (rank := tensor.rank or tensor.rank_above_noise) is not None)
    beyond = [">256"] if len(known) < len(ranked) else []
    return span([*map(str, known), *beyond]) if ranked else ""
