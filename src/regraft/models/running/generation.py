"""Having a model answer prompts, or go on from some tokens."""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from regraft.data.conversations import Passage, Turn
from regraft.engine import progress
from regraft.engine.job import seed_for
from regraft.models.running.decoding import Continuation, choose_next, decode
from regraft.models.running.memory import PREFILL_TOKENS, Footprint, decodes_packed, held
from regraft.models.running.model import RunningModel
from regraft.models.running.parking import can_park
from regraft.models.running.shards import in_shards

LONGEST_ANSWER = 256
_FEWEST_SAMPLED = 16
_SHARD = 64  # Fewer sequences would spend most of each step on reading the weights.
# A generation config holds its owner's taste in sampling. Here the model alone decides.
PLAIN_DECODING = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "use_cache": True,
}


def answer(
    model: RunningModel,
    prompts: Sequence[Passage],
    scratch: Path,
    *,
    longest: int = LONGEST_ANSWER,
    seed: int | None = None,
    temperature: float = 1,
    prompted_as: RunningModel | None = None,
) -> list[Passage]:
    """Each prompt with the model's answer: the greedy one, or with a seed a sample.

    A sample of plain text goes on after a stop token, as training text does. `prompted_as` is a model with the same
    token ids, whose chat template is used.
    """
    encoder, continuations = model.encoder, []
    for index, prompt in enumerate(prompts):
        ids = (prompted_as or model).encoder.prompt_ids(prompt) or [encoder.decoder_start]
        model.require_embedded(max(ids))
        most = min(longest, encoder.window - (len(ids) if model.kind == "causal" else 1))
        draws = None if seed is None else np.random.default_rng(seed_for(seed, str(index))).random(most).tolist()
        runs_on = draws is not None and not prompt.is_chat
        continuations.append(Continuation(ids, most, draws, _FEWEST_SAMPLED, runs_on, temperature))
    with progress.steps("Generating text", sum(one.longest for one in continuations)) as advance:
        for tokens in _generate(model, continuations, scratch) if prompts else ():
            advance(tokens)
    return [
        replace(
            prompt,
            turns=(*prompt.turns, Turn("assistant", encoder.decoded(one.answer))),
            generated=tuple(one.answer),
            is_sampled=seed is not None,
        )
        for prompt, one in zip(prompts, continuations, strict=True)
    ]


def until_stop(ids: list[int], stops: Sequence[int]) -> list[int]:
    """An answer's ids, with the token that ends it and without the padding after that."""
    return ids[: next((at + 1 for at, token in enumerate(ids) if token in stops), len(ids))]


def _generate(model: RunningModel, continuations: list[Continuation], scratch: Path) -> Iterator[int]:
    footprint, length = Footprint(model), max(len(one.prompt) + one.longest for one in continuations)
    count, need = min(footprint.sequences(length), len(continuations)), footprint.generating(length)
    if model.runner.is_distributed:
        shards = [continuations[first : first + _SHARD] for first in range(0, len(continuations), _SHARD)]
        answered = chain.from_iterable(in_shards(model, _answers, shards, scratch, need=need))
        for one, tokens in zip(continuations, answered, strict=True):
            one.answer = tokens
            yield len(tokens)
        return
    with held(model, need, scratch), model.fast():
        if decodes_packed(model):
            cache = count * length * footprint.cache_per_token * model.weights.product_dtype.itemsize // 2
            in_memory = model.runner.has_memory(need + cache) or not can_park(model.device)
            yield from decode(model, continuations, count, None if in_memory else scratch)
            return
        waiting = sorted(continuations, key=lambda one: -len(one.prompt))
        while waiting:
            most = max(min(count, 3 * PREFILL_TOKENS // len(waiting[0].prompt)), 1)
            size = -(-len(waiting) // -(-len(waiting) // most))  # Groups of equal size, with no small one at the end.
            _generate_padded(model, waiting[:size])
            yield sum(one.longest for one in waiting[:size])
            del waiting[:size]


def _answers(model: RunningModel, continuations: list[Continuation], scratch: Path) -> list[list[int]]:
    deque(_generate(model, continuations, scratch), maxlen=0)
    return [one.answer for one in continuations]


def _generate_padded(model: RunningModel, group: list[Continuation]) -> None:
    """By transformers' own `generate`, which knows every kind of cache."""
    stops, pad = model.encoder.stop_ids, model.tokenizer.pad_token_id or 0
    mask = (
        torch.arange(max(len(one.prompt) for one in group)) < torch.tensor([len(one.prompt) for one in group])[:, None]
    )
    mask = mask.flip(1) if model.kind == "causal" else mask
    tokens = torch.tensor([token for one in group for token in one.prompt])

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        rows = [row for row, one in enumerate(group) if not one.has_ended(stops)]
        chosen = torch.zeros_like(logits)
        chosen[rows, choose_next([group[row] for row in rows], logits[rows], stops)] = 1
        return chosen

    def have_ended(ids: Tensor, *_: object, **__: object) -> Tensor:
        return torch.tensor([one.has_ended(stops) for one in group], device=ids.device)

    model.generate(
        input_ids=torch.full(mask.shape, pad).masked_scatter_(mask, tokens).to(model.device),
        attention_mask=mask.long().to(model.device),
        logits_processor=[choose],
        stopping_criteria=[have_ended],
        max_new_tokens=max(one.longest for one in group),
        eos_token_id=None,
        pad_token_id=pad,
        **PLAIN_DECODING,
    )
