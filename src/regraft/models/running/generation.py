"""Batched generation, and the text that a model is measured on: a share of a file, or what the model generates."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files

import torch
from torch import Tensor

from regraft import wording
from regraft.data.text import Passage, TextFile, Turn
from regraft.engine import progress
from regraft.engine.job import seed_for
from regraft.errors import RegraftError
from regraft.models.running.model import PREFILL_TOKENS, RunningModel

LONGEST_ANSWER = 256
_SAMPLED_TOKENS, _FEWEST_SAMPLED = 80, 16
_TEMPERATURE, _TOP_K = 0.8, 50
_MOST_PROMPTS = 72
_USUAL_PROMPT, _USUAL_ANSWER = 40, 24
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


@dataclass(frozen=True)
class TextSample:
    passages: list[Passage]
    """In a seeded random order, so that any part of them is a fair sample."""
    notes: list[str]


def sample_text(
    model: RunningModel, text: TextFile | None, *, least: int, most: int, seed: int, fewest_passages: int = 2
) -> TextSample:
    """Between `least` and about `most` tokens of a file, or for None of what the model generates.

    The model answers the rows that have only a prompt.
    """
    notes = []
    if text is not None:
        offered = text.passages() if model.writes else list(text.rows)
    elif model.writes:
        offered = _generated_by(model, most, seed)
    else:
        offered = [Passage.of(line) for line in _built_in("requests") + _built_in("openings")]
        notes.append(f"{model.label} cannot write, so it was given built-in sentences. Your own text is a better test.")
    random.Random(seed).shuffle(offered)

    passages: list[Passage] = []
    tokens = used = 0
    while used < len(offered) and (tokens < most or len(passages) < fewest_passages):
        if offered[used].is_prompt and model.writes:
            _answer_next(model, offered, used, most - tokens)
        if examples := model.examples([offered[used]]):
            passages.append(offered[used])
            tokens += sum(example.tokens for example in examples)
        used += 1
    if tokens < least or len(passages) < fewest_passages:
        source = text.label if text else f"What {model.label} wrote"
        raise RegraftError(
            f"{source} is too short: {wording.count(tokens, 'token')} in {wording.count(len(passages), 'passage')}. "
            f"At least {least} tokens (about {least * 3 // 4} words) in {fewest_passages} passages are needed."
        )
    if text and (used < len(offered) or text.is_cut):
        notes.append(f"Used a sample of {tokens:,} tokens from {text.label}; --max-tokens sets how many.")
    return TextSample(passages, notes)


def answer(
    model: RunningModel, prompts: Sequence[Passage], *, longest: int = LONGEST_ANSWER, seed: int | None = None
) -> list[Passage]:
    """Each prompt with the model's answer: the greedy one, or with a seed a sampled one."""
    encoder = model.encoder
    ids = [encoder.prompt_ids(prompt) or [encoder.decoder_start] for prompt in prompts]
    model.require_embedded(max(map(max, ids), default=0))
    groups = list(_groups(model, ids, longest))
    warn_if_streamed(model, len(groups) * longest)
    answers: dict[int, list[int]] = {}
    with progress.steps("Generating text", len(groups) * longest) as advance:
        for group in groups:
            seeds = None if seed is None else [seed_for(seed, str(index)) for index in group]
            generated = _generate(model, [ids[index] for index in group], longest, _Chooser(seeds, advance))
            answers |= zip(group, generated, strict=True)
    return [
        replace(
            prompt,
            turns=(*prompt.turns, Turn("assistant", encoder.decoded(answers[index]))),
            generated=tuple(answers[index]),
        )
        for index, prompt in enumerate(prompts)
    ]


def warn_if_streamed(model: RunningModel, steps: int) -> None:
    """Say before generating that it will be slow."""
    if not model.is_whole and not model.warnings:
        enough = wording.size_as_typed(model.enough_to_hold())
        model.warnings.append(
            f"{model.label} is not held in memory, so generating reads it again for each token, up to {steps:,} "
            f"times. A --text file that has its answers is much faster, and so is --memory {enough}."
        )
        progress.display.get().warn(model.warnings[-1])


def until_stop(ids: list[int], stops: Sequence[int]) -> list[int]:
    """An answer's ids, with the token that ends it and without the padding after that."""
    return ids[: next((at + 1 for at, token in enumerate(ids) if token in stops), len(ids))]


class _Chooser:
    """Samples for each prompt from a generator of its own, so that an answer does not depend on its batch."""

    def __init__(self, seeds: Sequence[int] | None, advance: progress.Advance) -> None:
        self.generators, self.advance = [torch.Generator().manual_seed(seed) for seed in seeds or ()], advance

    def __call__(self, _: Tensor, logits: Tensor) -> Tensor:
        self.advance(1)
        if not self.generators:
            return logits
        best, tokens = logits.topk(min(_TOP_K, logits.shape[1]))
        draws = torch.stack([torch.rand(best.shape[1], generator=generator) for generator in self.generators])
        # The largest of the logits plus Gumbel noise is a sample from their softmax.
        chosen = (best / _TEMPERATURE - draws.log().neg().log().to(best.device)).argmax(1, keepdim=True)
        return logits.scatter(1, tokens.gather(1, chosen), torch.inf)


def _groups(model: RunningModel, prompts: Sequence[list[int]], longest: int) -> Iterator[list[int]]:
    """The indexes of the prompts that are answered together."""
    waiting = sorted(range(len(prompts)), key=lambda index: -len(prompts[index]))
    while waiting:
        width = len(prompts[waiting[0]])
        most = max(min(_MOST_PROMPTS, model.cache_tokens // (width + longest), PREFILL_TOKENS // width), 1)
        count = -(-len(waiting) // -(-len(waiting) // most))  # Groups of equal size, with no small one at the end.
        yield waiting[:count]
        del waiting[:count]


def _generate(model: RunningModel, prompts: list[list[int]], longest: int, chooser: _Chooser) -> list[list[int]]:
    encoder, is_causal = model.encoder, model.kind == "causal"
    width, pad = max(map(len, prompts)), encoder.tokenizer.pad_token_id or 0
    mask = torch.arange(width) < torch.tensor([len(ids) for ids in prompts])[:, None]
    mask = mask.flip(1) if is_causal else mask
    tokens = torch.tensor([token for ids in prompts for token in ids])
    longest = min(longest, encoder.window - (width if is_causal else 1))
    written = model.generate(
        input_ids=torch.full(mask.shape, pad).masked_scatter_(mask, tokens).to(model.device),
        attention_mask=mask.long().to(model.device),
        logits_processor=[chooser],
        min_new_tokens=min(_FEWEST_SAMPLED, longest) if chooser.generators else 0,
        max_new_tokens=longest,
        eos_token_id=list(encoder.stop_ids) or None,
        pad_token_id=pad,
        **PLAIN_DECODING,
    )
    return [until_stop(ids, encoder.stop_ids) for ids in written[:, width if is_causal else 1 :].tolist()]


def _answer_next(model: RunningModel, passages: list[Passage], first: int, tokens: int) -> None:
    """Put answers to about as many of the next prompts as will make this many tokens."""
    chosen: list[int] = []
    for index in range(first, len(passages)):
        if chosen and (tokens <= 0 or len(chosen) == _MOST_PROMPTS):
            break
        if passages[index].is_prompt:
            chosen.append(index)
            tokens -= len(model.encoder.prompt_ids(passages[index])) + _USUAL_ANSWER
    for index, answered in zip(chosen, answer(model, [passages[index] for index in chosen]), strict=True):
        passages[index] = answered


def _generated_by(model: RunningModel, tokens: int, seed: int) -> list[Passage]:
    """Answers to requests from a model that takes them, and continuations of openings from any other."""
    is_chat = bool(model.encoder.tokenizer.chat_template) and model.kind == "causal"
    lines = _built_in("requests" if is_chat or model.kind != "causal" else "openings")
    count = max(tokens // (_SAMPLED_TOKENS + _USUAL_PROMPT), 8)
    prompts = [Passage((Turn("user", lines[index % len(lines)]),), is_chat) for index in range(count)]
    answered = answer(model, prompts, longest=_SAMPLED_TOKENS, seed=seed)
    return [replace(passage, is_sampled=True) for passage in answered if passage.scored.strip()]


def _built_in(name: str) -> list[str]:
    return files("regraft.models.running").joinpath(f"{name}.txt").read_text(encoding="utf-8").splitlines()
