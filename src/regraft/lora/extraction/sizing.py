"""What a budget leaves for factors, once everything else in the adapter's file is paid for."""

from regraft import wording
from regraft.engine.writer import Plan
from regraft.errors import RegraftError
from regraft.lora.extraction.options import ExtractOptions
from regraft.lora.extraction.rounds import form_of
from regraft.lora.extraction.selection import TensorSelection
from regraft.lora.extraction.tailoring import costs_of
from regraft.lora.lowrank import LowRank
from regraft.lora.packing import pack
from regraft.tensors.derived import Joined
from regraft.tensors.spec import Spec


def room_for_factors(selection: TensorSelection, settings: ExtractOptions) -> tuple[TensorSelection, int]:
    """The selection, with embeddings and heads factored if they would not fit whole, and the bytes for factors."""
    assert settings.budget is not None
    costs = costs_of(selection.units, settings.dtype)
    needed = sum(cost * (unit.finding.rank or unit.side) for unit, cost in costs.items())
    options = [selection, selection.with_tables_factored()]
    overheads = [_overhead(option, settings) for option in options]
    least = [
        overhead + sum(costs_of(option.units, settings.dtype).values())
        for option, overhead in zip(options, overheads, strict=True)
    ]
    if settings.budget < min(least):
        raise RegraftError(
            f"--budget {wording.size(settings.budget)} is too small. The minimum, with every module at rank 1, is "
            f"{wording.size(min(least))} ({min(least)} bytes)."
        )
    # Whole tables fit if they leave the layers all that those need, or as much as the tables take themselves.
    fits_whole = settings.budget >= max(least[0], overheads[0] + min(needed, overheads[0] - overheads[1]))
    chosen = 0 if fits_whole or least[0] <= least[1] else 1
    return options[chosen], settings.budget - overheads[chosen]


def _overhead(selection: TensorSelection, settings: ExtractOptions) -> int:
    """The header and the whole tensors. The header is sized for full ranks, which have the most digits."""
    pairing, changes = selection.pairing, {}
    for unit in selection.units:
        blank = Joined(Spec(settings.dtype, (unit.side, 0)), ())
        for name in unit.names:
            changes[name] = LowRank(form_of(pairing, name), pairing.tuned.tensors[name].spec.shape, {0: (blank, blank)})
    files = {"adapter": pack(pairing, changes, selection.whole).tensors}
    factors = sum(cost * unit.side for unit, cost in costs_of(selection.units, settings.dtype).items())
    return Plan(files | ({"extra": selection.extra} if selection.extra else {}), {}).nbytes - factors
