"""`regraft verify`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from regraft import wording
from regraft.adapters.adapter import is_adapter
from regraft.adapters.reading import read_adapter
from regraft.checkpoint import sidefiles
from regraft.checkpoint.folders import open_checkpoint, read_weights, require_inside
from regraft.checkpoint.locating import locate
from regraft.checkpoint.locations import Wanted, split_stack
from regraft.checks.banks import check_bank
from regraft.checks.results import VerifyResult
from regraft.engine.digests import digest_files
from regraft.engine.runner import Runner
from regraft.errors import DamagedFileError, RegraftError
from regraft.formats import banks
from regraft.formats.datafiles import DATA_ROLES, only, read_data
from regraft.formats.receipt import RECEIPT, FileDigest, Input, Receipt, read_receipt
from regraft.options import PathLike

# Files that appear beside an output without being part of it.
_BYSTANDERS = (RECEIPT, sidefiles.REPORT, "Thumbs.db", "desktop.ini")


def verify_output(runner: Runner, folder: PathLike, inputs: Sequence[PathLike]) -> VerifyResult:
    label, path = os.fspath(folder), Path(folder).expanduser()
    if not (path / RECEIPT).is_file() and banks.is_bank(path):
        return _verify_bare_bank(label, path, inputs)
    receipt = read_receipt(path, label)
    given = [inputs] if isinstance(inputs, str | os.PathLike) else inputs
    faults = list(_output_faults(runner, path, receipt))
    bank = check_bank(path) if banks.VECTORS in receipt.files else None
    faults += [fault for fault in bank.faults if fault not in faults] if bank else []
    matched = {}
    for part in (part for argument in given for part in split_stack(argument)):
        actual = _digest_likeliest(runner, part, receipt.inputs)
        recorded = min(receipt.inputs, key=lambda one: _distance(one.files, actual), default=None)
        if recorded is None:
            faults.append(f"{part} was no input: the receipt lists none.")
        elif differences := list(_differences(recorded.files, actual)):
            faults += [f"{part} is not the {recorded.role} input ({recorded.source}): {d}" for d in differences]
        else:
            matched[part] = recorded.role
    return VerifyResult(
        folder=label,
        ok=not faults,
        faults=faults,
        made_by=receipt.command,
        bank=bank.shape if bank else None,
        warnings=bank.warnings if bank else [],
        files=len(receipt.files),
        size=sum(file.size for file in receipt.files.values()),
        inputs=matched,
        recorded_inputs=[(one.role, one.source) for one in receipt.inputs],
    )


def _verify_bare_bank(label: str, path: Path, inputs: Sequence[PathLike]) -> VerifyResult:
    if inputs:
        raise RegraftError(f"{label} has no {RECEIPT}, so there is nothing to check its inputs against.")
    bank = check_bank(path)
    note = f"{label} has no receipt, so its files were only checked against each other."
    return VerifyResult(
        folder=label, ok=not bank.faults, faults=bank.faults, bank=bank.shape, notes=[note], warnings=bank.warnings
    )


def _output_faults(runner: Runner, folder: Path, receipt: Receipt) -> Iterator[str]:
    weights, files, unreadable = {}, {}, set()
    for name, recorded in receipt.files.items():
        require_inside(name, RECEIPT)
        if not (folder / name).is_file():
            continue
        if recorded.tensors is None:
            files[name] = folder / name
            continue
        try:
            weights[name] = read_weights(folder / name, name)
        except RegraftError as error:
            unreadable.add(name)
            yield error.cause if isinstance(error, DamagedFileError) else str(error)
    expected = {name: digest for name, digest in receipt.files.items() if name not in unreadable}
    yield from _differences(expected, digest_files(runner, weights, files))
    for path in sorted(folder.rglob("*")):
        name = path.relative_to(folder).as_posix()
        is_hidden = any(part.startswith(".") or part == "__pycache__" for part in name.split("/"))
        if not (path.is_dir() or is_hidden or name in receipt.files or name in _BYSTANDERS):
            yield f"{name} is not in the receipt."


def _digest_likeliest(runner: Runner, argument: str, inputs: Sequence[Input]) -> dict[str, FileDigest]:
    """A model's folder also has the files of a donor or a tokenizer, so it may be meant as either."""

    def distance(actual: dict[str, FileDigest]) -> tuple[int, int]:
        return min(_distance(one.files, actual) for one in inputs)

    if not (as_data := _digest_data(runner, argument, inputs)):
        return _digest_input(runner, argument, inputs)
    if any(distance(as_data)):
        with suppress(RegraftError):
            return min(as_data, _digest_input(runner, argument, inputs), key=distance)
    return as_data


def _digest_data(runner: Runner, argument: str, inputs: Sequence[Input]) -> dict[str, FileDigest]:
    """What a command read of an input that is no model, if the argument has the files of one."""
    candidates = [one.files for one in inputs if one.role in DATA_ROLES]
    if not candidates:
        return {}
    location = locate(argument, wanted=Wanted("input", beside=tuple(name for files in candidates for name in files)))
    folder = location.folder
    for recorded in candidates:
        is_meant = location.path.is_dir() or location.path.name in recorded
        if is_meant and all((folder / name).is_file() for name in recorded):
            weights = {
                name: only(read_data(folder / name, name), digest.tensors)
                for name, digest in recorded.items()
                if digest.tensors is not None
            }
            return digest_files(runner, weights, {name: folder / name for name in recorded if name not in weights})
    return {}


def _digest_input(runner: Runner, argument: str, inputs: Sequence[Input]) -> dict[str, FileDigest]:
    location = locate(argument)
    if location.path.is_file() and not sidefiles.matches(location.path.name, sidefiles.WEIGHTS):
        return digest_files(runner, {}, {location.path.name: location.path})
    checkpoint = open_checkpoint(location)
    (source,) = (read_adapter(checkpoint).checkpoint if is_adapter(checkpoint) else checkpoint).sources
    # Which files count, and which as weights, is as the receipt has it.
    plain = {name for one in inputs for name, digest in one.files.items() if digest.tensors is None}
    for name in plain:
        require_inside(name, RECEIPT)
    files = {name: location.folder / name for name in plain if (location.folder / name).is_file()}
    weights = {name: content for name, content in source.weights.items() if name not in files}
    return digest_files(runner, weights, {**source.files, **files})


def _differences(expected: Mapping[str, FileDigest], actual: Mapping[str, FileDigest]) -> Iterator[str]:
    for name, recorded in expected.items():
        if name not in actual:
            yield f"{name} is missing."
        elif not recorded.matches(actual[name]):
            old, new = recorded.short_tensors, actual[name].short_tensors
            tensors = [key for key in old | new if old.get(key) != new.get(key)]
            yield f"{name} has changed{f', in {wording.listing(tensors, 3)}' if tensors else ''}."


def _distance(expected: Mapping[str, FileDigest], actual: Mapping[str, FileDigest]) -> tuple[int, int]:
    """How far an input is from a recorded one, by its tensors first and then by its files."""
    old, new = ({item for file in side.values() for item in file.short_tensors.items()} for side in (expected, actual))
    return len(old ^ new), len(list(_differences(expected, actual)))
