"""What running a model takes of the memory, and setting that aside."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine.runner import Runner
from regraft.models.classes import Classes
from regraft.models.running.examples import BATCH_TOKENS, DEFAULT_CONTEXT, WAVE_TOKENS
from regraft.models.running.model import RunningModel
from regraft.models.running.parking import can_park

MODELLING_CODE = 100_000_000
"""What transformers imports to run a model, and its tokenizer."""
_DECODING_CODE = 170_000_000
"""Numba, and the kernel for attention."""
PREFILL_TOKENS = 1024
"""The most tokens of prompts that go through the model in one step of generating."""
_MOST_SEQUENCES = 256
_LEAST_CACHE_BYTES, _MOST_CACHE_BYTES = 512_000_000, 8_000_000_000
_STATE_COPIES = 3  # A paused pass holds its embeddings, its hidden states, and a block's output.
_LOGIT_COPIES = 3


@dataclass(frozen=True)
class Footprint:
    """Sizes in bytes, from the model's shapes alone."""

    model: RunningModel

    @property
    def further_weights(self) -> int:
        """What holding it whole takes beyond streaming it."""
        weights = self.model.weights
        return max(weights.whole_bytes - weights.resident_bytes - weights.block_bytes, 0)

    def states(self, tokens: int, *, inside_blocks: bool = False) -> int:
        """What a walk holds for this many tokens at a stop."""
        width, widest = self.model.widths
        return 4 * tokens * (_STATE_COPIES * width + (widest + 2 * width if inside_blocks else 0))

    def activations(self, tokens: int | None = None) -> int:
        """What a block takes while it computes a batch."""
        (width, widest), tokens = self.model.widths, tokens or max(BATCH_TOKENS, self.model.context)
        is_eager = self.model.config.get_text_config()._attn_implementation == "eager"
        scores = 3 * (self.model.text_field("num_attention_heads") or 0) if is_eager else 2
        routed = 3 * width * (self.model.text_field("num_experts_per_tok") or 0)
        return 4 * tokens * (3 * widest + 6 * width + routed + scores * min(tokens, self.model.context))

    @property
    def one_pass(self) -> int:
        """What it takes for a moment to predict a batch. The logits only come once the last block has gone."""
        return max(self.model.weights.block_bytes + self.activations(), logit_bytes(self.model.vocabulary))

    def backward(self, tokens: int, *, recomputes: bool) -> int:
        """What a backward pass keeps: the activations of every block, or of one and the inputs of all."""
        depth, weights = len(self.model.blocks), self.model.weights
        kept = 2 * self.activations(tokens) * (1 if recomputes else depth) + 4 * tokens * self.model.widths[0] * depth
        head = weights.bytes_of([f"{weights.head}.weight"]) if weights.head and not weights.is_whole else 0
        return kept + head + logit_bytes(self.model.vocabulary) * 4 * min(tokens, BATCH_TOKENS) // (3 * BATCH_TOKENS)

    def sequences(self, length: int) -> int:
        """How many of this length are generated together. It follows from the model alone, so that the text does."""
        elements = sum(value.spec.numel for value in set(self.model.weights.values.values()))
        cache = min(max(2 * elements, _LEAST_CACHE_BYTES), _MOST_CACHE_BYTES)
        return min(max(cache // (length * self.cache_per_token), 1), _MOST_SEQUENCES)

    def generating(self, length: int) -> int:
        """The least that generating takes. Where it can, it keeps only one block's keys and values in memory."""
        cache = self.sequences(length) * length * self.cache_per_token
        cache //= max(len(self.model.blocks), 1) if decodes_packed(self.model) and can_park(self.model.device) else 1
        step = self.model.weights.block_bytes + self.activations(PREFILL_TOKENS)
        return cache + max(step, logit_bytes(self.model.vocabulary) * self.sequences(length) // BATCH_TOKENS)

    @property
    def cache_per_token(self) -> int:
        model = self.model
        heads, size = model.text_field("num_attention_heads") or 1, model.text_field("head_dim")
        elements = (model.text_field("num_key_value_heads") or heads) * (size or model.widths[0] // heads)
        itemsize = model.fast_dtype.itemsize if decodes_packed(model) else 4
        return 2 * itemsize * max(len(model.blocks), 1) * elements


def decodes_packed(model: RunningModel) -> bool:
    """Whether tokens meet only in attention that transformers lets us replace, so that sequences can share one row."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None) or ()
    has_state = model.is_recurrent or getattr(config, "attention_chunk_size", None)
    is_replaceable = getattr(model.module, "_supports_attention_backend", False) and model.takes("position_ids")
    is_plain = {*kinds} <= {"full_attention", "sliding_attention"} and not has_state
    return model.kind == "causal" and model.device == "cpu" and is_replaceable and is_plain


def logit_bytes(vocabulary: int) -> int:
    return 4 * _LOGIT_COPIES * BATCH_TOKENS * vocabulary


@contextmanager
def held(model: RunningModel, beside: int = 0, scratch: Path | None = None) -> Iterator[bool]:
    """For work that passes through a model many times: hold it whole if it fits beside this many bytes, and say so.

    Otherwise it streams, from files in `scratch` for the weights that would have to be computed each time.
    """
    runner, weights, footprint = model.runner, model.weights, Footprint(model)
    if weights.is_whole:
        yield True
    elif runner.has_memory((further := footprint.further_weights) + footprint.one_pass + beside):
        runner.budget.keep(further)
        try:
            weights.hold(whole=True)
            yield True
        finally:
            weights.hold(whole=False)
            runner.budget.release(further)
    else:
        if scratch:
            weights.write_out(scratch)
        yield False


def open_running(
    runner: Runner,
    classes: Classes,
    checkpoints: Sequence[Checkpoint],
    *,
    tokens: int,
    generates: bool = False,
    beside: int = 0,
    whole: bool = False,
    context: int = DEFAULT_CONTEXT,
    dtype: str = "float32",
) -> list[RunningModel]:
    """Models that run side by side, with memory set aside until they are closed. This refuses if there is too little.

    Args:
        tokens: How many each model is given at one time.
        generates: Whether the first will generate.
        beside: The bytes that the caller needs meanwhile.
        whole: Hold them whole if they fit. A single pass is as fast without.
    """
    files = [checkpoint.files for checkpoint in checkpoints]  # One without a tokenizer borrows another's.
    models = [RunningModel(runner, classes, one, files, context=context, dtype=dtype) for one in checkpoints]
    kept, need = _needs(models, tokens, generates)
    labels = " and ".join(model.label for model in models) if len(models) < 3 else wording.count(len(models), "model")
    runner.require_memory(f"Running {labels}", kept + need + beside, here=True)
    runner.budget.keep(kept)
    models[0].closing.callback(runner.budget.release, kept)
    for model in models:
        model.start()
        if whole:
            model.closing.enter_context(held(model, beside))
    return models


def streaming_bytes(
    runner: Runner, classes: Classes, checkpoint: Checkpoint, *, tokens: int, generates: bool = False
) -> int:
    """The least memory in which `open_running` would run this model alone. No weight is read."""
    return sum(_needs([RunningModel(runner, classes, checkpoint)], tokens, generates))


def _needs(models: Sequence[RunningModel], tokens: int, generates: bool) -> tuple[int, int]:
    """What stays taken while they are open, and what one of them takes beyond that while it computes."""
    footprints, wave = list(map(Footprint, models)), min(max(tokens, BATCH_TOKENS), WAVE_TOKENS)
    kept = MODELLING_CODE + sum(one.model.weights.resident_bytes + one.states(wave) for one in footprints)
    need = max(one.one_pass for one in footprints)
    if models[1:]:  # The first model's logits wait for those of each other.
        need += logit_bytes(models[0].vocabulary) // _LOGIT_COPIES
    if generates and models[0].can_generate:
        kept += _DECODING_CODE * decodes_packed(models[0])
        need = max(need, footprints[0].generating(models[0].context))
    return kept, need
