"""Common tokens, each alone at the start of a text.

Most models make an attention sink of the first position, and every later token depends on it. A fit's texts all begin
with a start token, but where the tokenizer adds none, a runtime begins plain text with whatever comes first. A model
that was fitted to only the one kind of start can fail to make a sink of the other, and then gets the whole text wrong.
"""

from collections import Counter
from collections.abc import Sequence

from regraft.fitting.teachers import Teacher
from regraft.models.running.examples import ENCODER, Batch, Example, batched_by_length

_ONE_FOR_EVERY = 32


def first_tokens(teachers: Sequence[Teacher]) -> list[Batch]:
    """Drawn from their training texts, if their model can meet any of them there."""
    model = teachers[0].model
    # A recurrent layer pads each sequence to a whole chunk, so hundreds of them would take gigabytes.
    if model.kind != "causal" or model.encoder.adds_start or model.is_recurrent:
        return []
    counts = Counter(token for one in teachers for example in one.split.training for token in example.ids[ENCODER])
    common = counts.most_common(counts.total() // _ONE_FOR_EVERY)
    return batched_by_length([Example({ENCODER: [token]}) for token, _ in common])
