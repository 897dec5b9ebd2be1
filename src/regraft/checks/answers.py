"""A few prompts with each compared model's greedy answer, and the first token at which the answers part."""

import os
from collections.abc import Mapping, Sequence
from itertools import accumulate

from regraft.checks.results import END, Answer, AnsweredPrompt
from regraft.data.conversations import Passage
from regraft.errors import RegraftError
from regraft.models.running.generation import answer
from regraft.models.running.memory import Footprint
from regraft.models.running.model import RunningModel
from regraft.models.tokenizers import token_pieces
from regraft.workspace import Workspace

_TRIED, _SHOWN, _LONGEST = 6, 3, 48


def answered_prompts(
    work: Workspace, passages: Sequence[Passage], source: str, models: Mapping[RunningModel, RunningModel]
) -> list[AnsweredPrompt]:
    """The first few passages' prompts, with a preference for those on which the answers part.

    `models` has the reference first, and gives for each the model in whose chat template it is prompted.
    """
    prompts = list(dict.fromkeys(filter(None, map(_prompt_of, passages))))[:_TRIED]
    if not prompts:
        return []
    if streamed := next((model for model in models if not _fits_whole(model)), None):
        work.notes.append(f"No answers are shown, since {streamed.label} would be read from disk for each token.")
        return []
    try:
        written = [
            answer(model, prompts, work.scratch, longest=_LONGEST, prompted_as=like) for model, like in models.items()
        ]
    except RegraftError as error:  # The figures are measured by now, and stand without these.
        work.notes.append(f"No answers are shown. {error}")
        return []
    answered = [
        AnsweredPrompt(text=source, prompt=prompt.turns[-1].text, answers=_side_by_side(list(models), answers))
        for prompt, *answers in zip(prompts, *written, strict=True)
    ]
    return sorted(answered, key=lambda one: one.answers[0].parts_at is None)[:_SHOWN]


def parting(first: Sequence[str], second: Sequence[str]) -> tuple[int, int] | None:
    """The index in each of the first piece that is not the other's. Their tokenizers may cut one text differently."""
    texts = "".join(first), "".join(second)
    shared = len(os.path.commonprefix(texts))  # noqa: RUF071 - these are no paths.
    if shared == min(map(len, texts)):
        return None
    ours, theirs = (list(accumulate(map(len, pieces), initial=0)) for pieces in (first, second))
    start = max(start for start in {*ours} & {*theirs} if start <= shared)
    return ours.index(start), theirs.index(start)


def _prompt_of(passage: Passage) -> Passage | None:
    """What comes before the first answer. Plain text has none, unless a model wrote it from an opening."""
    first = next((at for at, turn in enumerate(passage.turns) if turn.role == "assistant"), 0)
    return passage.up_to(first) if first and (passage.is_chat or passage.generated) else None


def _fits_whole(model: RunningModel) -> bool:
    footprint = Footprint(model)
    return model.runner.has_memory(footprint.further_weights + footprint.one_pass + footprint.generating(model.context))


def _side_by_side(models: Sequence[RunningModel], passages: Sequence[Passage]) -> list[Answer]:
    reference, *others = pieces = list(map(_pieces, models, passages))
    partings = [parting(reference, other) for other in others]
    places = [min((one[0] for one in partings if one), default=None), *(one[1] if one else None for one in partings)]
    return [
        Answer(model=model.label, pieces=own, parts_at=place)
        for model, own, place in zip(models, pieces, places, strict=True)
    ]


def _pieces(model: RunningModel, passage: Passage) -> list[str]:
    ids = [token for token in passage.generated if token not in model.encoder.stop_ids]
    pieces = [piece for piece, _ in token_pieces(model.tokenizer, ids) if piece]
    return [*pieces, END] if len(ids) < len(passage.generated) else pieces
