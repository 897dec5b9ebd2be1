"""The memory that an extraction's jobs will take, told before the first of them runs."""

from collections.abc import Collection, Sequence

from regraft.delta.rank import measure
from regraft.delta.survey import Kind, Subject
from regraft.delta.svd import MAX_RANK
from regraft.lora.extraction.eora import MOMENT_COPIES
from regraft.lora.extraction.intervals import refining_bytes
from regraft.lora.extraction.options import ExtractOptions
from regraft.lora.extraction.tailoring import HEADROOM
from regraft.tensors.spec import Spec


def needs(subjects: Sequence[Subject], factorable: Collection[str], settings: ExtractOptions) -> tuple[int, int]:
    """The least and the most that the largest job needs. The ranks that the first round finds decide between them."""
    least = most = 0
    for subject in subjects:
        least = max(least, subject.matrices[0].job(measure).need)
        if subject.name in factorable:
            most = max(most, _need(subject, settings, _highest_rank(subject, settings)))
            least = max(least, _need(subject, settings, settings.rank or 1) if subject.kind is Kind.LAYER else 0)
    return least, most


def _highest_rank(subject: Subject, settings: ExtractOptions) -> int:
    matrix = subject.matrices[0]
    if settings.budget is None:
        return settings.rank or MAX_RANK
    return HEADROOM * (settings.budget // Spec(settings.dtype, (matrix.rows + matrix.columns,)).nbytes + 1)


def _need(subject: Subject, settings: ExtractOptions, rank: int) -> int:
    matrix, holds = subject.matrices[0], 0
    rank = min(rank, matrix.rows, matrix.columns)
    if settings.exact:
        holds = refining_bytes(matrix.rows, matrix.columns, rank)
    if settings.text and not subject.form.is_stack:
        # A table's rows are tokens, of which only the frequencies are kept.
        inputs = matrix.rows if subject.form.is_transposed and subject.kind is Kind.LAYER else matrix.columns
        holds = max(holds, MOMENT_COPIES * 4 * inputs**2)
    return matrix.job(measure, rank=rank, holds=holds).need
