"""`regraft.json`: what went into an output, what was done, and what came out.

In the file, a pattern stands for each long run of tensors, such as a model's experts. Reading expands them, and brings
an older version up to date, so no other code knows of either.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import Field
from pydantic_core import to_jsonable_python

from regraft.errors import RegraftError
from regraft.formats import tensor_groups
from regraft.formats.jsonfiles import dump_json, parse_versioned
from regraft.formats.local_paths import PublicNames
from regraft.formats.stored_fits import with_current_fit
from regraft.formats.tensor_groups import SHORT_DIGEST, Digests
from regraft.results import Record, Result
from regraft.version import __version__
from regraft.wording import natural_order

RECEIPT = "regraft.json"


class FileDigest(Record):
    size: int
    digest: str
    tensors: dict[str, str] | None = None
    """For a weights file, the start of each tensor's digest."""

    @property
    def short_tensors(self) -> dict[str, str]:
        """The start of each tensor's digest. It is empty for a file that holds no weights."""
        return self.tensors or {}

    def matches(self, other: "FileDigest | None") -> bool:
        return other is not None and (self.size, self.digest) == (other.size, other.digest)


class Input(Record):
    role: str
    source: str
    revision: str | None = None
    fingerprint: str | None = None
    files: dict[str, FileDigest]
    decoded: list[str] | None = None
    """The codes and scales that dequantizing used up."""


class Entry(Record):
    """What became of one tensor."""

    tensor: str
    action: str
    reason: str | None = None
    sources: list[str] | None = None
    """The input tensors that it stands for, where they have other names."""


class Execution(Record):
    """Where the jobs ran."""

    device: str
    nodes: dict[str, int] | None = None
    """How many jobs each Ray node ran."""
    retried_on_cpu: int | None = None
    """Jobs for which the device lacked memory, a dtype or an operator. The CPU may round them otherwise."""
    resumed: int | None = None
    """Jobs that an interrupted run had finished."""


class Receipt(Record):
    format: Literal["regraft-receipt"] = "regraft-receipt"
    version: int = 2
    regraft: str = __version__
    command: str
    options: dict[str, Any]
    execution: Execution | None = None
    inputs: list[Input]
    account: list[Entry]
    result: dict[str, Any]
    files: dict[str, FileDigest]
    grouped: list[str] | None = None
    """In the file, the fields of `result` that hold patterns."""
    omits_components: bool = Field(default=False, exclude=True)
    """Whether an input may have had weights beside its own that are not listed."""


def encode_receipt(receipt: Receipt, result: Result, names: PublicNames) -> bytes:
    """The file's content. The result comes apart from the rest, so that a long one is never all JSON at once."""
    long = {field: items for field, items in result if tensor_groups.can_be_grouped(items)}
    # One item of each list shows whether the list is private.
    public = result.model_copy(update={field: items[:1] for field, items in long.items()}).public_json()
    lists = {field: tensor_groups.grouped_items(items) for field, items in long.items() if public[field]}
    fields = {
        "options": names.in_json(to_jsonable_python(receipt.options)),
        "inputs": [
            _with_names_changed(one, tensor_groups.patterns_for, tensor_groups.grouped_digests)
            for one in receipt.inputs
        ],
        "account": _grouped_account(receipt.account, names),
        "result": names.in_json(public | lists),
        "files": _with_digests_changed(receipt.files, tensor_groups.grouped_digests),
        "grouped": list(lists),
    }
    return dump_json(receipt.model_copy(update=fields).model_dump(mode="json", exclude_none=True))


def read_receipt(folder: Path, label: str, remedy: str = "") -> Receipt:
    if not (folder / RECEIPT).is_file():
        cause = f"has no {RECEIPT}, so regraft did not write it" if folder.is_dir() else "is not a folder"
        raise RegraftError(f"{label} {cause}. {remedy}".rstrip())
    return parse_receipt(folder / RECEIPT, f"{RECEIPT} in {label}")


def parse_receipt(path: Path, label: str) -> Receipt:
    """A receipt of any version, with each tensor listed."""
    receipt = parse_versioned(Receipt, path, label)
    receipt = receipt.model_copy(update={"result": with_current_fit(receipt.result, receipt.options)})
    if receipt.version == 1:
        return _from_version_1(receipt)
    try:
        lists = {field: tensor_groups.expanded_items(receipt.result.get(field)) for field in receipt.grouped or ()}
        fields = {
            "inputs": [
                _with_names_changed(one, tensor_groups.expanded_names, tensor_groups.expanded_digests)
                for one in receipt.inputs
            ],
            "account": _expanded_account(receipt.account),
            "result": receipt.result | lists,
            "files": _with_digests_changed(receipt.files, tensor_groups.expanded_digests),
            "grouped": None,
        }
    except (ValueError, RecursionError) as error:
        raise RegraftError(f"{label} is damaged: {error}.") from None
    return receipt.model_copy(update=fields)


def _from_version_1(receipt: Receipt) -> Receipt:
    """It lists every tensor with its whole digest. The earliest merges did not read a model's components."""

    def shortened(digests: Digests) -> Digests:
        return {name: digest[:SHORT_DIGEST] for name, digest in digests.items()}

    fields = {
        "inputs": [_with_names_changed(one, list, shortened) for one in receipt.inputs],
        "files": _with_digests_changed(receipt.files, shortened),
        "omits_components": not receipt.options.get("counts_components"),
    }
    return receipt.model_copy(update=fields)


def _with_names_changed(
    one: Input, names: Callable[[list[str]], list[str]], digests: Callable[[Digests], Digests]
) -> Input:
    decoded = one.decoded and names(one.decoded)
    return one.model_copy(update={"files": _with_digests_changed(one.files, digests), "decoded": decoded})


def _with_digests_changed(
    files: Mapping[str, FileDigest], change: Callable[[Digests], Digests]
) -> dict[str, FileDigest]:
    return {
        name: file.model_copy(update={"tensors": file.tensors and change(file.tensors)}) for name, file in files.items()
    }


def _grouped_account(account: Sequence[Entry], names: PublicNames) -> list[Entry]:
    rows = (
        ((entry.action, entry.reason, tuple(tensor_groups.patterns_for(entry.sources or ()))), (entry.tensor,))
        for entry in account
    )
    return [
        Entry(tensor=pattern, action=action, reason=reason and names.in_prose(reason), sources=list(sources) or None)
        for (action, reason, sources), (pattern,) in tensor_groups.fold_long_runs(rows)
    ]


def _expanded_account(groups: Sequence[Entry]) -> list[Entry]:
    tensor_groups.require_plausible(name for group in groups for name in (group.tensor, *(group.sources or ())))
    entries = []
    for group in groups:
        sources = group.sources and tensor_groups.expanded_names(group.sources)
        names = tensor_groups.expand(group.tensor)
        entries += [group.model_copy(update={"tensor": name, "sources": sources}) for name in names]
    return sorted(entries, key=lambda entry: natural_order(entry.tensor))
