"""The text that a model is measured on: a share of the user's file, or what the model writes itself."""

import random
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import torch

from regraft import wording
from regraft.data.text import Passage, TextFile, Turn
from regraft.engine import progress
from regraft.errors import RegraftError
from regraft.models.configs import quietly
from regraft.models.running.live import LiveModel

_NEW_TOKENS = 80
_BATCH = 72


@dataclass(frozen=True)
class Probe:
    passages: list[Passage]
    """In a seeded random order, so that any part of them is a fair sample."""
    notes: list[str]


def gather(
    live: LiveModel, text: TextFile | None, *, least: int, most: int, seed: int, fewest_passages: int = 2
) -> Probe:
    """Between `least` and about `most` tokens."""
    notes = []
    if text is not None:
        offered = text.passages() if live.writes else list(text.rows)
        offered = [passage for passage in offered if not passage.is_prompt]
    elif live.writes:
        offered = _written_by(live, most, seed)
    else:
        offered = [Passage.of(line) for line in _prompts("requests") + _prompts("openings")]
        notes.append(f"{live.label} cannot write, so it was given built-in sentences. Your own text is a better test.")
    random.Random(seed).shuffle(offered)

    rows = live.model.get_input_embeddings().weight.shape[0]
    passages: list[Passage] = []
    tokens = used = 0
    while used < len(offered) and (tokens < most or len(passages) < fewest_passages):
        examples = [example for example in live.examples(offered[used]) if all(example.inputs.values())]
        if any(max(ids) >= rows for example in examples for ids in example.inputs.values()):
            raise RegraftError(f"The tokenizer of {live.label} gives ids beyond the {rows} rows of its embedding.")
        passages += [offered[used]] * bool(examples)
        tokens += sum(example.tokens for example in examples)
        used += 1
    if tokens < least or len(passages) < fewest_passages:
        source = text.label if text else f"What {live.label} wrote"
        raise RegraftError(
            f"{source} is too short: {wording.count(tokens, 'token')} in {wording.count(len(passages), 'passage')}. "
            f"At least {least} tokens (about {least * 3 // 4} words) in {fewest_passages} passages are needed."
        )
    if text and (used < len(offered) or text.is_cut):
        notes.append(f"Used a sample of {tokens:,} tokens from {text.label}; --max-tokens sets how many.")
    return Probe(passages, notes)


def _prompts(name: str) -> list[str]:
    return files("regraft.models.running").joinpath(f"{name}.txt").read_text(encoding="utf-8").splitlines()


def _written_by(live: LiveModel, tokens: int, seed: int) -> list[Passage]:
    """Answers to requests from a model that takes them, and continuations of openings from any other."""
    is_chat = bool(live.tokenizer.chat_template) and live.kind == "causal"
    prompts = _prompts("requests" if is_chat or live.kind != "causal" else "openings")
    wanted = [prompts[index % len(prompts)] for index in range(max(tokens // (_NEW_TOKENS + 40), 8))]
    passages = []
    device = live.model.device
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        progress.steps("Writing probe text", len(wanted)) as advance,
    ):
        torch.manual_seed(seed)
        for first in range(0, len(wanted), _BATCH):
            batch = [Passage((Turn("user", prompt),), is_chat) for prompt in wanted[first : first + _BATCH]]
            for asked, answer in zip(batch, _answers(live, batch), strict=True):
                if answer.strip():
                    passages.append(Passage((*asked.turns, Turn("assistant", answer)), is_chat))
            advance(len(batch))
    return passages


def _answers(live: LiveModel, batch: list[Passage]) -> list[str]:
    tokenizer, is_causal = live.tokenizer, live.kind == "causal"
    prompts = [
        (live.start_for(asked) if is_causal else [])
        + tokenizer(live.rendered(asked, to_be_answered=True), add_special_tokens=not is_causal).input_ids
        for asked in batch
    ]
    prompts = [ids[-(live.window // 2) :] for ids in prompts]
    width, pad = max(map(len, prompts)), tokenizer.pad_token_id or 0

    def padded(rows: list[list[int]], filler: int) -> Any:
        full = [
            [filler] * (width - len(row)) + row if is_causal else row + [filler] * (width - len(row)) for row in rows
        ]
        return torch.tensor(full, device=live.model.device)

    new_tokens = min(_NEW_TOKENS, live.window - width)
    with quietly(), torch.no_grad():
        written = live.model.generate(
            input_ids=padded(prompts, pad),
            attention_mask=padded([[1] * len(ids) for ids in prompts], 0),
            do_sample=True,
            num_beams=1,
            temperature=0.8,
            top_k=50,
            min_new_tokens=min(16, new_tokens),
            max_new_tokens=new_tokens,
            pad_token_id=next((i for i in (tokenizer.pad_token_id, tokenizer.eos_token_id) if i is not None), 0),
            use_cache=True,
        )
    answers = tokenizer.batch_decode(written[:, width:] if is_causal else written, skip_special_tokens=True)
    return [answer.strip() if batch[0].is_chat or not is_causal else f" {answer.strip()}" for answer in answers]
