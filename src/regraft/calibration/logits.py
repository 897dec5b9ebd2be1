"""A file of logits and labels: rows of any kind, or the arrays of an `.npz`."""

import math
import zlib
from array import array
from collections.abc import Iterable
from dataclasses import asdict, replace
from itertools import chain
from typing import Any
from zipfile import BadZipFile

import numpy as np

from regraft.calibration import temperatures
from regraft.calibration.arguments import FitOptions
from regraft.calibration.cross_validation import ValidatedFit
from regraft.calibration.labels import SUM_TOLERANCE, target_of
from regraft.calibration.log_loss import Scored
from regraft.calibration.results import CalibrateResult, Fitted
from regraft.calibration.temperatures import Floats, Link
from regraft.checkpoint.staging import Target, staged
from regraft.data.tables import BadRow, DataFile, Row, as_numbers, as_text, converted, is_blank, lowered, read_rows
from regraft.engine.runner import Runner
from regraft.engine.writer import Plan, write
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import dump_json
from regraft.provenance import describe_files

LOGITS, TYPE = "logits", "type"


def read_logits(file: DataFile, settings: FitOptions) -> Scored:
    if file.path.suffix.lower() == ".npz":
        return _from_arrays(replace(file, counts_in="Row"), settings)
    return _from_rows(read_rows(file, settings.label_column), settings)


def group_name(cell: Any) -> str | None:
    return None if is_blank(cell) else as_text(cell)


def _from_rows(rows: Iterable[Row], settings: FitOptions) -> Scored:
    logits, targets, widths = array("d"), array("d"), array("q")
    types: list[str | None] = []
    values: list[str | None] = []
    link = settings.link

    def add(row: Row) -> None:
        nonlocal link
        own = _logits_in(row)
        link = link or _link_for(len(own))
        if link == "sigmoid" and widths and len(own) != widths[0]:
            raise BadRow(f"is ragged: it has {len(own)} logits, and the first row has {widths[0]}")
        target = target_of(row.need(settings.label_column), len(own), link)
        if len(own) < 2 or not math.isfinite(sum(own)):
            _check(own, target, link)
        logits.extend(own)
        targets.extend(target)
        widths.append(len(own))
        types.append(group_name(row.fields.get(TYPE)))
        if settings.by:
            values.append(group_name(row.need(settings.by)))

    count = sum(1 for _ in converted(rows, add))
    columns = np.asarray(logits), np.asarray(targets), np.asarray(widths)
    return Scored.of(link or "softmax", *columns, np.arange(count), types, values if settings.by else None)


def _logits_in(row: Row) -> list[float]:
    cell = row.listed(LOGITS)
    if isinstance(cell, str) and not row.file.is_typed and "," in cell and cell.strip("+-0123456789") == ",":
        raise BadRow(f"has the logits {cell!r}, which may be one number or two. Put them in brackets, with points")
    if not (numbers := as_numbers(cell)):
        raise BadRow(f"has logits that are not a flat list of numbers: {repr(cell)[:80]}")
    return numbers


def _link_for(width: int) -> Link:
    return "sigmoid" if width == 1 else "softmax"


def _check(logits: list[float], target: list[float], link: Link) -> None:
    """Minus infinity marks an option that is not offered, as in a padded row."""
    for logit, share in zip(logits, target, strict=True):
        if math.isnan(logit):
            raise BadRow("has a NaN logit")
        if logit == math.inf or (logit == -math.inf and (share > 0 or link == "sigmoid")):
            raise BadRow("has an infinite logit" + " for its answer" * (logit < 0 < share))
    if link == "softmax" and sum(map(math.isfinite, logits)) < 2:
        raise BadRow("is ragged: it has one logit, and a softmax needs two or more")


def _from_arrays(file: DataFile, settings: FitOptions) -> Scored:
    arrays = _arrays(file, settings)
    logits = arrays[LOGITS].astype(np.float64, copy=False).reshape(len(arrays[LOGITS]), -1)
    count, width = logits.shape
    link = settings.link or _link_for(width)
    targets = _plain_targets(logits, arrays[settings.label_column], link)
    if targets is None:
        # Row by row is slower, but reads every form and names each fault.
        rows = (Row(file, at + 1, {name: own[at].tolist() for name, own in arrays.items()}) for at in range(count))
        return _from_rows(rows, settings)
    types, values = (_group_names(arrays[name]) if name in arrays else None for name in (TYPE, settings.by or ""))
    return Scored.of(link, logits.ravel(), targets.ravel(), np.full(count, width), np.arange(count), types, values)


def _arrays(file: DataFile, settings: FitOptions) -> dict[str, Any]:
    needed = [LOGITS, settings.label_column, *filter(None, [settings.by])]
    try:
        with file.path.open("rb") as handle, np.lib.npyio.NpzFile(handle, allow_pickle=False) as archive:
            stored = lowered({name: name for name in archive.files})
            stored |= {"label": stored["labels"]} if "labels" in stored and "label" not in stored else {}
            if absent := [name for name in needed if name not in stored]:
                raise RegraftError(f"{file.label} has no array `{absent[0]}`; it has {', '.join(archive.files)}.")
            arrays = {name: np.atleast_1d(archive[stored[name]]) for name in chain(needed, {TYPE} & stored.keys())}
    except (ValueError, EOFError, BadZipFile, zlib.error) as error:
        raise RegraftError(
            f"{file.label} is not an .npz of plain arrays ({error}). Pad rows that have fewer options with -inf."
        ) from None
    logits = arrays[LOGITS]
    if logits.ndim > 2 or not logits.size or logits.dtype.kind not in "fiu":
        raise RegraftError(
            f"`logits` in {file.label} is {logits.dtype} of {logits.shape}, not numbers by row and option."
        )
    for name, own in arrays.items():
        if len(own) != len(logits):
            raise RegraftError(f"{file.label} is ragged: `{name}` has {len(own)} rows, and `logits` has {len(logits)}.")
    return arrays


def _plain_targets(logits: Floats, labels: Any, link: Link) -> Floats | None:
    """The targets, if all the rows are numeric and sound."""
    if labels.dtype.kind not in "fiub":
        return None
    targets: Floats = labels.astype(np.float64).reshape(len(logits), -1)
    if targets.shape[1] == 1 < logits.shape[1]:
        targets = (targets == np.arange(logits.shape[1])).astype(np.float64)
        if not targets.any(1).all():
            return None
    if targets.shape != logits.shape or not ((targets >= 0) & (targets <= 1)).all():
        return None
    offered = np.isfinite(logits)
    if link == "sigmoid":
        return targets if offered.all() else None
    totals = targets.sum(1, keepdims=True)
    is_sound = (offered | (np.isneginf(logits) & (targets == 0))).all() and (offered.sum(1) > 1).all()
    return np.divide(targets, totals, targets) if is_sound and (np.abs(totals - 1) <= SUM_TOLERANCE).all() else None


def _group_names(column: Any) -> list[str | None]:
    cells = (column.astype(str) if column.dtype.kind == "S" else column).reshape(len(column), -1)[:, 0].tolist()
    names = {cell: group_name(cell) for cell in set(cells)}
    return [names[cell] for cell in cells]


def calibrate_logits(file: DataFile, target: Target, settings: FitOptions, dry_run: bool) -> CalibrateResult:
    settings.refuse_shuffling()
    scored = read_logits(file, settings)
    fitted = Fitted(kind="logits", rows=len(scored.rows), questions=len(scored.rows))
    if dry_run:
        return CalibrateResult(**dict(fitted), source=file.label, output=target.label, dry_run=True)
    fit = ValidatedFit(scored, settings)
    fitted, warnings = fit.report(fitted)
    result = CalibrateResult(**dict(fitted), source=file.label, output=target.label, dry_run=False, warnings=warnings)
    with Runner(1) as runner, staged(target) as stage:
        written = write(runner, stage, Plan({}, {temperatures.FILE: dump_json(fit.calibration.model_dump())}))
        written.publish("calibrate", asdict(settings), describe_files("logits", file), [], result)
    return result
