"""Generating many sequences at once, with a new one taking the place of each that ends.

Every step puts its tokens in one row: the next of each running sequence, and the prompts of those that join. So one
read of a block serves them all, and nothing is padded.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from regraft.models.running.examples import ENCODER, Batch, Example
from regraft.models.running.memory import PREFILL_TOKENS
from regraft.models.running.model import RunningModel
from regraft.models.running.parking import evict, file_backed

_ATTENTION = "regraft_packed"


@dataclass(eq=False)
class Continuation:
    """A prompt, and what has been generated after it."""

    prompt: list[int]
    longest: int
    draws: Sequence[float] | None
    """For each token a number from 0 to 1, with which it is sampled. Without them the likeliest is taken."""
    shortest: int = 0
    """No stop token is sampled before this many."""
    runs_on: bool = False
    """Whether it goes on after a stop token."""
    temperature: float = 1
    answer: list[int] = field(default_factory=list)

    def has_ended(self, stops: Sequence[int]) -> bool:
        return len(self.answer) >= self.longest or (bool(self.answer) and self.answer[-1] in stops and not self.runs_on)


def choose_next(continuations: Sequence[Continuation], logits: Tensor, stops: Sequence[int]) -> list[int]:
    """Add a token to each. A sample is drawn with its own numbers, so that it does not depend on its batch."""
    if continuations[0].draws is None:
        tokens = logits.argmax(-1)
    else:
        if early := [row for row, one in enumerate(continuations) if len(one.answer) < one.shortest]:
            logits[
                torch.tensor(early)[:, None], torch.tensor([s for s in stops if s < logits.shape[1]]).long()
            ] = -torch.inf
        sums = logits.sub_(logits.amax(-1, keepdim=True)).div_(continuations[0].temperature).exp_().cumsum_(-1)
        draws = sums.new_tensor([[one.draws[len(one.answer)]] for one in continuations if one.draws is not None])
        tokens = torch.searchsorted(sums, draws * sums[:, -1:], right=True)[:, 0].clamp_(max=logits.shape[1] - 1)
    for one, token in zip(continuations, chosen := tokens.tolist(), strict=True):
        one.answer.append(token)
    return chosen


@dataclass(eq=False)
class _Cache:
    """Keys and values by attention layer, slot and position, and where the tokens of the present step belong."""

    shape: tuple[int, int]
    dtype: torch.dtype
    folder: Path | None
    """With one, only the layer that is running has its pages in memory."""
    threads: ThreadPoolExecutor
    layers: list[list[Tensor]] = field(default_factory=list)
    slots: Tensor = field(init=False)
    positions: Tensor = field(init=False)
    calls: int = 0

    def attention(self, query: Tensor, key: Tensor, value: Tensor, settings: dict[str, Any]) -> Tensor:
        from regraft.models.running.attention_kernel import attend  # Numba is large, so only generating loads it.

        if self.calls == len(self.layers):
            self.layers.append([self._table(states) for states in (key, value)])
        tables, self.calls = self.layers[self.calls], self.calls + 1
        for table, states in zip(tables, (key, value), strict=True):
            table[self.slots, self.positions] = states[0].transpose(0, 1).to(self.dtype)
        queries = query[0].transpose(0, 1).float().contiguous().numpy()
        output = np.empty((*queries.shape[:2], value.shape[-1]), np.float32)
        keys, values = [
            (table.view(torch.uint16) if self.dtype == torch.bfloat16 else table).numpy() for table in tables
        ]
        sinks: Any = torch.full(queries.shape[1:2], -torch.inf) if settings.get("s_aux") is None else settings["s_aux"]
        scale, window = settings.get("scaling") or query.shape[-1] ** -0.5, settings.get("sliding_window")
        softcap, sinks = settings.get("softcap") or 0, sinks.detach().float().numpy()

        def run(part: slice) -> None:
            slots, positions = self.slots[part].numpy(), self.positions[part].numpy()
            attend(
                queries[part],
                keys,
                values,
                slots,
                positions,
                scale,
                softcap,
                window or self.shape[1],
                sinks,
                output[part],
            )

        size = -(-len(queries) // (4 * torch.get_num_threads()))
        list(self.threads.map(run, (slice(first, first + size) for first in range(0, len(queries), size))))
        for table in tables if self.folder else ():
            evict(table.data_ptr(), table.nbytes)
        return torch.from_numpy(output)[None].to(query.dtype)

    def _table(self, states: Tensor) -> Tensor:
        shape = torch.Size((*self.shape, states.shape[1], states.shape[3]))
        if self.folder is None:
            return torch.empty(shape, dtype=self.dtype)
        return file_backed(self.folder, shape.numel() * self.dtype.itemsize).view(self.dtype).view(shape)


def decode(
    model: RunningModel, continuations: Sequence[Continuation], slots: int, folder: Path | None
) -> Iterator[int]:
    """Fill in the answers, and after each step say how many tokens it generated. `folder` takes the cache."""
    waiting, stops = deque(continuations), model.encoder.stop_ids
    shape = min(slots, len(waiting)), max(len(one.prompt) + one.longest for one in waiting)
    running: dict[int, Continuation] = {}
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        cache = _Cache(shape, model.weights.product_dtype, folder, threads)
        while waiting or running:
            joining = 0
            for slot in (slot for slot in range(shape[0]) if slot not in running):
                if waiting and (not joining or len(running) + joining + len(waiting[0].prompt) <= PREFILL_TOKENS):
                    running[slot] = waiting.popleft()
                    joining += len(running[slot].prompt)
            with _attending(model, cache), torch.no_grad():
                choose_next(list(running.values()), _step(model, cache, running), stops)
            yield len(running)
            running = {slot: one for slot, one in running.items() if not one.has_ended(stops)}


def _step(model: RunningModel, cache: _Cache, running: dict[int, Continuation]) -> Tensor:
    """The logits of each running sequence's next token."""
    ids, slots, positions, ends = list[int](), list[int](), list[int](), list[int]()
    for slot, one in running.items():
        new, length = one.answer[-1:] or one.prompt, len(one.prompt) + len(one.answer)
        ids += new
        slots += [slot] * len(new)
        positions += range(length - len(new), length)
        ends.append(len(ids) - 1)
    cache.slots, cache.positions, cache.calls = torch.tensor(slots), torch.tensor(positions), 0
    example = Example({ENCODER: ids}, positions=ends, media={"position_ids": cache.positions[None]})
    return model.forward(Batch((example,))).rows


@contextmanager
def _attending(model: RunningModel, cache: _Cache) -> Iterator[None]:
    def attention(_: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, **settings: Any) -> tuple[Tensor, None]:
        return cache.attention(query, key, value, settings), None

    config, name = model.config.get_text_config(), f"{_ATTENTION}_{id(cache)}"
    before = config._attn_implementation
    AttentionInterface.register(name, attention)
    config._attn_implementation = name
    try:
        yield
    finally:
        config._attn_implementation = before
        del AttentionInterface._global_mapping[name]
        model.weights.leave()
