"""The first promise: every tensor of every weights file in every input is accounted for, or nothing is published."""

from collections.abc import Iterable, Mapping, Sequence

from regraft import wording
from regraft.checkpoint.checkpoint import Source
from regraft.engine.job import parts_of
from regraft.errors import refuse_if
from regraft.formats.receipt import Entry
from regraft.tensors.value import Stored, Value

_DECODED = "It was decoded into the weight that it belongs to."


def completed(account: Sequence[Entry], sources: Iterable[Source], named: Sequence[Mapping[str, Value]]) -> list[Entry]:
    """An operation's account, with what opening its inputs left out, and with the tensors behind its entries.

    An entry covers the input tensors of its name, and all that are read by a value of that name in any of `named`.
    """
    entries = {entry.tensor: entry for entry in account}
    added: dict[str, Entry] = {}
    unnamed: dict[tuple[object, str], str] = {}
    for source in sources:
        left_out = {entry.tensor: entry for entry in source.left_out}
        added |= {name: entry for name, entry in left_out.items() if name not in entries}
        for name, value in source.named:
            if name in entries or name in left_out:
                continue
            if name in source.decoded:
                added[name] = Entry(tensor=name, action="decoded", reason=_DECODED)
            else:
                unnamed[value.file, value.name] = name

    behind: dict[str, dict[str, None]] = {}
    for name in entries if unnamed else ():
        for part in parts_of(tuple(tensors[name] for tensors in named if name in tensors)):
            if isinstance(part, Stored) and (stored := unnamed.pop((part.file, part.name), None)):
                behind.setdefault(name, {})[stored] = None
    covered = {stored for entry in account for stored in entry.sources or ()}
    if missing := list(dict.fromkeys(name for name in unnamed.values() if name not in covered)):
        problem = f"regraft cannot say what would become of {wording.listing(missing)}. Please report this as a bug."
        refuse_if([problem], "Nothing was written, because a tensor would have been lost without a word")
    return [
        *(
            entry.model_copy(update={"sources": [*(entry.sources or ()), *behind.pop(entry.tensor)]})
            if entry.tensor in behind
            else entry
            for entry in account
        ),
        *added.values(),
    ]
