"""`calibrate --logits`: a file of logits and labels, as rows of any kind or as the arrays of an `.npz`."""

import math
import zlib
from array import array
from collections.abc import Iterable
from dataclasses import asdict, replace
from itertools import chain
from typing import Any
from zipfile import BadZipFile

import numpy as np

from regraft import wording
from regraft.calibration import temperatures
from regraft.calibration.arguments import TemperatureOptions
from regraft.calibration.cross_validation import ValidatedFit
from regraft.calibration.labels import SUM_TOLERANCE, target_of
from regraft.calibration.log_loss import Scored
from regraft.calibration.results import CalibrateResult, Fitted
from regraft.calibration.temperatures import Floats, Link
from regraft.data.tables import BadRow, DataFile, Row, as_numbers, as_text, converted, is_blank, lowered, read_rows
from regraft.engine.writer import Plan
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import dump_json
from regraft.workspace import Workspace

LOGITS, TYPE, PROBABILITIES = "logits", "type", "probabilities"
_COARSEST_ROUNDING = 0.01


def read_logits(file: DataFile, options: TemperatureOptions) -> Scored:
    if file.path.suffix.lower() == ".npz":
        return _from_arrays(replace(file, counts_in="Row"), options)
    return _from_rows(read_rows(file, options.label_column), options)


def group_name(cell: Any) -> str | None:
    return None if is_blank(cell) else as_text(cell)


def _from_rows(rows: Iterable[Row], options: TemperatureOptions) -> Scored:
    logits, targets, widths = array("d"), array("d"), array("q")
    types: list[str | None] = []
    values: list[str | None] = []
    link = options.link

    def add(row: Row) -> None:
        nonlocal link
        numbers = _logits_in(row)
        link = link or _link_for(len(numbers))
        if link == "sigmoid" and widths and len(numbers) != widths[0]:
            raise BadRow(f"is ragged: it has {len(numbers)} logits, and the first row has {widths[0]}")
        target = target_of(row.need(options.label_column), len(numbers), link)
        if len(numbers) < 2 or not math.isfinite(sum(numbers)):
            _check(numbers, target, link)
        logits.extend(numbers)
        targets.extend(target)
        widths.append(len(numbers))
        types.append(group_name(row.fields.get(TYPE)))
        if options.by:
            values.append(group_name(row.need(options.by)))

    count = sum(1 for _ in converted(rows, add))
    columns = np.asarray(logits), np.asarray(targets), np.asarray(widths)
    return Scored.of(link or "softmax", *columns, np.arange(count), types, values if options.by else None)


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
            raise BadRow("has an infinite logit for its answer" if logit < 0 < share else "has an infinite logit")
    if link == "softmax" and sum(map(math.isfinite, logits)) < 2:
        raise BadRow("is ragged: it has one logit, and a softmax needs two or more")


def _from_arrays(file: DataFile, options: TemperatureOptions) -> Scored:
    arrays = _arrays(file, options)
    logits = arrays[LOGITS].astype(np.float64, copy=False).reshape(len(arrays[LOGITS]), -1)
    count, width = logits.shape
    link = options.link or _link_for(width)
    targets = _plain_targets(logits, arrays[options.label_column], link)
    if targets is None:
        # Row by row is slower, but reads every form and names each fault.
        rows = (
            Row(file, at + 1, {name: column[at].tolist() for name, column in arrays.items()}) for at in range(count)
        )
        return _from_rows(rows, options)
    types, values = (_group_names(arrays[name]) if name in arrays else None for name in (TYPE, options.by or ""))
    return Scored.of(link, logits.ravel(), targets.ravel(), np.full(count, width), np.arange(count), types, values)


def _arrays(file: DataFile, options: TemperatureOptions) -> dict[str, Any]:
    needed = [LOGITS, options.label_column, *filter(None, [options.by])]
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
    for name, column in arrays.items():
        if len(column) != len(logits):
            raise RegraftError(
                f"{file.label} is ragged: `{name}` has {len(column)} rows, and `logits` has {len(logits)}."
            )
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


def calibrate_logits(
    work: Workspace, file: DataFile, options: TemperatureOptions, logits_are: str | None
) -> CalibrateResult:
    options.refuse_shuffling()
    scored = read_logits(file, options)
    if logits_are == PROBABILITIES:
        scored = from_probabilities(work, scored, file.label)
    elif logits_are is None and (sign := sign_of_probabilities(scored)):
        raise RegraftError(
            f"The logits in {file.label} look like probabilities: {sign}. A fit to those would be wrong. "
            "Pass --logits-are probabilities to convert them, or --logits-are logits if that is what they are."
        )
    fitted, files = Fitted(kind="logits", rows=len(scored.rows), questions=len(scored.rows)), {}
    if not work.dry_run:
        fit = ValidatedFit(scored, options)
        fitted, warnings = fit.report(fitted)
        work.notes += fit.notes
        work.warnings += warnings
        files[temperatures.FILE] = dump_json(fit.calibration.model_dump())
    result = CalibrateResult(**dict(fitted), source=file.label, output=work.target.label, dry_run=work.dry_run)
    return work.publish(Plan({}, files), [], result, asdict(options) | {"logits_are": logits_are})


def sign_of_probabilities(scored: Scored) -> str | None:
    """What shows that these numbers have been through a softmax or a sigmoid, if anything does."""
    values = scored.logits
    if scored.link == "sigmoid":
        return "all are from 0 to 1" if values.min() >= 0 and values.max() <= 1 else None
    starts, is_padding = np.cumsum(scored.widths) - scored.widths, np.isneginf(values)
    lowest = np.minimum.reduceat(np.where(is_padding, np.inf, values), starts)
    if 2 * np.count_nonzero(lowest >= 0) <= len(starts):
        return None
    totals = np.add.reduceat(np.where(is_padding, 0, values), starts)
    for whole in (1, 100):
        if 2 * np.count_nonzero((lowest >= 0) & (np.abs(totals / whole - 1) <= SUM_TOLERANCE)) > len(starts):
            return f"most rows have no negative number and sum to {whole}"
    if (lowest > 0).all() and totals.max() <= 1 + SUM_TOLERANCE and np.median(totals) > 0.5:
        return "all are above 0 and no row sums to more than 1, as with the likeliest few of many options"
    return None


def from_probabilities(work: Workspace, scored: Scored, label: str) -> Scored:
    """Logits that give these probabilities. Under a softmax, a row may be in any unit, such as percent."""
    is_sigmoid, offered = scored.link == "sigmoid", np.isfinite(scored.logits)
    shares = scored.logits[offered]
    if (outside := (shares < 0) | (shares > (1 if is_sigmoid else 100))).any():
        row = np.repeat(scored.rows, scored.widths)[offered][outside][0] + 1
        raise RegraftError(
            f"Row {row} of {label} has {shares[outside][0]:g}, which is no probability. Leave out --logits-are for "
            "logits or log-probabilities."
        )
    sides = np.stack([shares, 1 - shares]) if is_sigmoid else shares[None]
    # A zero has been rounded, and would make one wrong answer cost an infinite loss.
    least = sides.min(where=sides > 0, initial=_COARSEST_ROUNDING) / 2
    if zeros := int(np.count_nonzero(sides == 0)):
        work.warnings.append(
            f"Read each probability of 0, {wording.count(zeros, 'time')} in all, as {least:.2g}. Logits, or more "
            "decimals, would give a truer fit."
        )
    logits, logarithms = scored.logits.copy(), np.log(np.maximum(sides, least))
    logits[offered] = logarithms[0] - logarithms[1] if is_sigmoid else logarithms[0]
    form = "log(p / (1 − p))" if is_sigmoid else "log(p)"
    work.notes.append(f"Converted the probabilities to logits. Apply the temperature to logits too, or to {form}.")
    return replace(scored, logits=logits)
