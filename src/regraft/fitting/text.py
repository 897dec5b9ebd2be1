"""The text that a model is measured on or fitted to: drawing it, and the one split into fitted and held-out."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from regraft import wording
from regraft.data.conversations import Passage
from regraft.data.text import Text
from regraft.errors import RegraftError
from regraft.fitting.self_text import built_in, written_by
from regraft.models.running.examples import Example, tokens_in
from regraft.models.running.generation import LONGEST_ANSWER, answer
from regraft.models.running.model import RunningModel
from regraft.options import FEWEST_PASSAGES
from regraft.workspace import Workspace

_USUAL_ANSWER = 64
_HELD_OUT_EVERY, _VALIDATION_EVERY = 4, 5
# An eighth of much text is held out, within these bounds, since each token's logits wait on disk.
_LEAST_HELD_OUT, _MOST_HELD_OUT = 1000, 3000
_MOST_VALIDATION = 2000


@dataclass(frozen=True)
class TextSample:
    passages: list[Passage]
    """In a seeded random order, so that any part of them is a fair sample."""
    notes: list[str]


@dataclass(frozen=True)
class Split:
    """Each part is in a random order of its passages, so that any first part of it is a fair sample."""

    training: list[Example]
    validation: list[Example]
    """On these a step chooses its settings. It may then fit to them too."""
    held_out: list[Example]
    """Nothing is fitted to these, and no setting is chosen on them."""
    kinds: Sequence[str] = ()
    """The kind of each held-out passage."""

    @property
    def fitting(self) -> list[Example]:
        return [*self.training, *self.validation]


def offered(
    model: RunningModel, text: Text, tokens: int, seed: int, context: int | None = None
) -> tuple[list[Passage], bool]:
    """More than enough passages of a text, some of which may wait for an answer, and whether they are all."""
    return text.sample(
        tokens, seed, context=min(context or model.context, model.encoder.window), by_line=not model.can_generate
    )


def sample_text(
    work: Workspace,
    model: RunningModel,
    text: Text | None,
    *,
    least: int,
    most: int,
    fewest_passages: int = 2,
    is_broad: bool = False,
    context: int | None = None,
) -> TextSample:
    """Between `least` and about `most` tokens of a text, or for None of what the model writes.

    The model answers the rows that have only a prompt. Prose is cut to fill `context`, by default the model's.
    """
    notes, is_whole = list(text.notes) if text else [], True
    if text is not None:
        waiting, is_whole = offered(model, text, most, work.seed, context)
    elif model.can_generate:
        waiting = written_by(model, most, work.seed, work.scratch, is_broad=is_broad)
    else:
        waiting = [Passage.of(prompt.context) for prompt in built_in("requests") + built_in("openings")]
        random.Random(work.seed).shuffle(waiting)
        notes.append(f"{model.label} cannot write, so it was given built-in sentences. Your own text is a better test.")

    passages: list[Passage] = []
    tokens = used = 0
    while used < len(waiting) and (tokens < most or len(passages) < fewest_passages or waiting[used].generated):
        if waiting[used].is_prompt and model.can_generate:
            _answer_next(work, model, waiting, used, most - tokens, fewest_passages - len(passages))
        if examples := model.examples([waiting[used]]):
            passages.append(waiting[used])
            tokens += tokens_in(examples)
        used += 1
    source = text.label if text else f"What {model.label} wrote"
    if tokens < least or len(passages) < min(fewest_passages, 2):
        raise RegraftError(
            f"{source} is too short: {wording.count(tokens, 'token')} in {wording.count(len(passages), 'passage')}. "
            f"At least {least} tokens (about {least * 3 // 4} words) in {fewest_passages} passages are needed."
        )
    if text:
        notes += _unread(model, text, passages)
        if used < len(waiting) or not is_whole:
            notes.append(f"Used a sample of {tokens:,} tokens from all over {source}; --max-tokens sets how many.")
    return TextSample(passages, notes)


def split(model: RunningModel, passages: Sequence[Passage], source: str) -> Split:
    """Passages that repeat, or that answer the same prompt, fall on one side. A repeat is held out only once."""
    alike: dict[str, list[Passage]] = {}
    for passage in passages:
        alike.setdefault(_subject(passage), []).append(passage)
    require_variety(len(alike), source)
    sizes = [tokens_in(model.examples(group)) for group in alike.values()]
    held = _taken(sizes[: len(sizes) // _HELD_OUT_EVERY], _enough_to_judge(sum(sizes)), FEWEST_PASSAGES)
    validated = _taken(sizes[held : held + max((len(sizes) - held) // _VALIDATION_EVERY, 1)], _MOST_VALIDATION, 2)
    groups = list(alike.values())
    parts = groups[held + validated :], groups[held : held + validated], map(dict.fromkeys, groups[:held])
    training, validation, held_out = ([passage for group in part for passage in group] for part in parts)
    kinds = [passage.kind for passage in held_out]
    return Split(model.examples(training), model.examples(validation), model.examples(held_out), kinds)


def held_out_tokens(total: int) -> int:
    """About how many `split` holds out."""
    return min(_enough_to_judge(total), total // _HELD_OUT_EVERY)


def _enough_to_judge(total: int) -> int:
    return min(max(total // 8, _LEAST_HELD_OUT), _MOST_HELD_OUT)


def require_variety(count: int, source: str) -> None:
    if count < FEWEST_PASSAGES:
        raise RegraftError(
            f"{source} has {wording.count(count, 'different example')}. At least {FEWEST_PASSAGES} are needed, "
            "because a part is held out, and about 50 is a good number."
        )


def first_passages(examples: Sequence[Example], tokens: int) -> list[Example]:
    """The examples of as many whole passages as it takes to reach this many tokens, and of two at least."""
    last = examples[_taken([example.tokens for example in examples], tokens, 1) - 1]
    return [example for example in examples if example.passage <= max(last.passage, examples[0].passage + 1)]


def _taken(sizes: Sequence[int], tokens: int, fewest: int) -> int:
    """How many of the first make this many tokens."""
    return min(max(sum(total < tokens for total in accumulate(sizes)) + 1, fewest), len(sizes))


def _subject(passage: Passage) -> str:
    return " ".join((passage.context if passage.has_answer else passage.scored).split())


def _answer_next(
    work: Workspace, model: RunningModel, passages: list[Passage], first: int, tokens: int, fewest: int
) -> None:
    """Put answers to about as many of the next prompts as will make this many tokens.

    Where there are many prompts, the answers are cut shorter, since variety teaches more than length.
    """
    answered = [len(passage.generated) for passage in passages[:first] if passage.generated]
    longest = min(max(tokens // (len(passages) - first), 2 * _USUAL_ANSWER), LONGEST_ANSWER)
    usual, chosen = sum(answered) // len(answered) if answered else _USUAL_ANSWER, list[int]()
    for index in range(first, len(passages)):
        if tokens <= 0 and index - first >= fewest:
            break
        if passages[index].is_prompt:
            chosen.append(index)
            tokens -= len(model.encoder.prompt_ids(passages[index])) + usual
        else:
            tokens -= tokens_in(model.examples([passages[index]]))
    for index, passage in zip(
        chosen, answer(model, [passages[i] for i in chosen], work.scratch, longest=longest), strict=True
    ):
        passages[index] = passage


def _unread(model: RunningModel, text: Text, passages: Sequence[Passage]) -> Iterator[str]:
    chat = model.encoder.format
    if unused := [f"`{name}`" for name in chat.unused_fields(passages)]:
        reader = "The chat template of" if model.tokenizer.chat_template else "Having no chat template,"
        yield f"{reader} {model.label} does not use these fields of {text.label}: {wording.listing(unused, 8)}."
    if any(map(chat.ignores_calls, passages)):
        yield f"The chat template of {model.label} writes no tool calls, so they were scored as plain JSON."
