"""A checkpoint as a model that runs: whole, or block by block. Both ways give the same figures.

    a, b = open_running(work.runner, work.classes, [reference, other], tokens=8000)
    batches = a.batches(passages)
    for first, second in zip(a.predict(batches), b.predict(batches)): ...
    for stop in a.walk(batches, before=a.linear_layers): ...

What that takes of the memory is counted in `memory`.
"""

import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Self

import torch
import transformers
from greenlet import getcurrent
from torch import Tensor, nn

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.sidefiles import SideFiles
from regraft.data.conversations import Passage
from regraft.engine import progress
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.errors import RegraftError
from regraft.models import roles
from regraft.models.classes import Classes, task_type
from regraft.models.running import products
from regraft.models.running.encoder import TextEncoder
from regraft.models.running.examples import BATCH_TOKENS, DEFAULT_CONTEXT, Batch, Example, ModelKind, batched, waves
from regraft.models.running.pooling import pooled, read_pooling
from regraft.models.running.streaming import StreamedModule, Watch
from regraft.models.running.taps import Place, Tap
from regraft.models.running.walk import Overflow, Prediction, Walk, walk
from regraft.models.view import ModelView, view_of
from regraft.tensors.loading import load
from regraft.tensors.value import Value

NARROWEST_FOR_BF16 = 256
_NO_LIMIT = 10**9  # A tokenizer that knows no limit gives a huge one.


class RunningModel:
    """`open_running` makes them. Names of modules and parameters are those in memory, as in `ModelView`."""

    def __init__(
        self,
        runner: Runner,
        classes: Classes,
        checkpoint: Checkpoint,
        lent: Sequence[SideFiles] = (),
        *,
        context: int = DEFAULT_CONTEXT,
        dtype: str = "float32",
    ) -> None:
        """No weight is read until `start`. `context` is the most tokens that it is given in one sequence."""
        self.runner, self.classes, self.label, self.device = runner, classes, checkpoint.label, runner.device
        self.context = context
        self.pooling = read_pooling(checkpoint)
        self.architecture = classes.own(checkpoint)
        self.kind: ModelKind = model_kind(classes, checkpoint)
        self.view = self._view_of(checkpoint)
        self.files = [checkpoint.files, *lent]
        """Its own side files, and then those that may lend it a tokenizer or a processor."""
        self.weights = StreamedModule(runner, self.architecture, self.view.tensors, dtype)
        self.module, self.config = self.weights.module, self.weights.module.config
        self.closing = ExitStack()
        self.closing.callback(self.weights.close)
        self._pooling_tensors: dict[str, Tensor] = {}
        if self.module.can_generate():
            self.module.generation_config = _generation_config(self.module, checkpoint)

    def start(self) -> Self:
        """Read the weights that belong to no block."""
        self.weights.hold(whole=False)
        self._read_pooling()
        return self

    def close(self) -> None:
        self.closing.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # What the model is.

    @property
    def can_generate(self) -> bool:
        return self.kind in ("causal", "encoder-decoder")

    @property
    def has_binary_labels(self) -> bool:
        """Whether each of a classifier's labels is a question of its own, with a row of logits for no and yes."""
        return bool(self.config.num_labels == 1 or self.config.problem_type == "multi_label_classification")

    @property
    def blocks(self) -> list[str]:
        return self.weights.blocks

    @property
    def head(self) -> str | None:
        return self.architecture.head

    def block_of(self, name: str) -> str | None:
        return self.weights.block_of(name)

    @cached_property
    def linear_layers(self) -> list[str]:
        """Every `nn.Linear` and `Conv1D` that only multiplies, the head among them."""
        return [name for name, module in self.architecture.modules.items() if module.is_linear]

    @cached_property
    def matrices(self) -> list[str]:
        """The weights of those, and of the stacks of experts."""
        stacked = (name for stack in self.weights.stacks.values() for name in stack.matrices)
        return [*(f"{module}.weight" for module in self.linear_layers), *stacked]

    @cached_property
    def widths(self) -> tuple[int, int]:
        """The width of the hidden states, and that of the widest activation inside a block."""
        shapes = [shape[-2:] for name, shape in self.architecture.shapes.items() if self.block_of(name) and shape[1:]]
        widest = max(map(max, shapes), default=1)
        return self.text_field("hidden_size") or max(map(min, shapes), default=widest), widest

    @property
    def vocabulary(self) -> int:
        """The number of logits in a prediction of a token."""
        return 0 if self.kind == "embedding" else self.architecture.shapes.get(f"{self.head}.weight", (0,))[0]

    @cached_property
    def pads(self) -> bool:
        """Whether examples of unequal length can share a batch without changing one another's results."""
        # What a separate expert is given cannot be traced back to tokens, so padding could not be taken out of it.
        has_separate_experts = any(map(roles.expert_of, self.architecture.modules))
        finds_last_token = self.kind != "classifier" or self.text_field("pad_token_id") is not None
        return self.takes("attention_mask") and finds_last_token and not has_separate_experts

    @property
    def is_recurrent(self) -> bool:
        """Whether any of its layers carries a state from token to token."""
        return getattr(self.module, "_is_stateful", False)

    def takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.module.forward).parameters

    def text_field(self, name: str) -> Any:
        """A size or an id from the text model's config, or None."""
        value = getattr(self.config.get_text_config(), name, None)
        return value if isinstance(value, int) and value >= 0 else None

    @property
    def stop_ids(self) -> list[int]:
        stops = getattr(getattr(self.module, "generation_config", None), "eos_token_id", None)
        return [] if stops is None else list(stops) if isinstance(stops, list) else [stops]

    # From passages to batches.

    def require_text(self) -> None:
        if not self.takes("input_ids"):
            remedy = "--images DIR" if self.takes("pixel_values") else "--audio DIR"
            name = self.architecture.class_name
            raise RegraftError(f"{self.label} is a {name}, which does not take text. `compare` runs it with {remedy}.")

    @cached_property
    def tokenizer(self) -> Any:
        self.require_text()
        loaded = (self.classes.tokenizer(files) for files in self.files)
        if (tokenizer := next((one for one in loaded if one is not None), None)) is None:
            raise RegraftError(f"{self.label} has no tokenizer that loads, so it cannot be given text.")
        return tokenizer

    @cached_property
    def longest_input(self) -> int | None:
        """The most tokens that it reads, if it or its tokenizer says."""
        limits = [self.tokenizer.model_max_length, self.text_field("max_position_embeddings")]
        table = getattr(getattr(self.module.base_model, "embeddings", None), "position_embeddings", None)
        if isinstance(table, nn.Embedding) and table.padding_idx is not None:
            limits.append(table.num_embeddings - table.padding_idx - 1)  # RoBERTa counts from after its padding.
        return min((limit for limit in limits if isinstance(limit, int) and 0 < limit < _NO_LIMIT), default=None)

    @cached_property
    def encoder(self) -> TextEncoder:
        limits = [self.longest_input, self.context, self.pooling and self.pooling.longest]
        generation = getattr(self.module, "generation_config", None)
        stops = [*self.stop_ids, self.tokenizer.eos_token_id]
        starts = (getattr(source, "decoder_start_token_id", None) for source in (generation, self.config))
        return TextEncoder(
            self.label,
            self.tokenizer,
            self.kind,
            window=int(min(limit for limit in limits if limit and limit > 0)),
            stop_ids=tuple(dict.fromkeys(stop for stop in stops if stop is not None)),
            decoder_start=next((start for start in starts if start is not None), 0),
            pooling=self.pooling,
        )

    def examples(self, passages: Sequence[Passage]) -> list[Example]:
        examples = [
            replace(example, passage=index)
            for index, passage in enumerate(passages)
            for example in self.encoder.examples(passage)
        ]
        self.require_embedded(max((max(ids) for example in examples for ids in example.ids.values()), default=0))
        return examples

    def batches(self, passages: Sequence[Passage], tokens: int = BATCH_TOKENS) -> list[Batch]:
        """Each example's `passage` is its index among these."""
        return batched(self.examples(passages), pads=self.pads, tokens=tokens)

    def embeds(self, token: int) -> bool:
        shape = self.architecture.shapes.get(f"{self.architecture.embedding}.weight", ())
        return len(shape) != 2 or token < shape[0]

    def require_embedded(self, token: int) -> None:
        if not self.embeds(token):
            raise RegraftError(f"The tokenizer of {self.label} gives id {token:,}, beyond the rows of its embedding.")

    # Running.

    def predict(self, batches: Sequence[Batch], title: str | None = None) -> Iterator[Prediction]:
        """One prediction for each batch, in order. Only one batch's logits exist at a time."""
        with progress.steps(title, len(batches) * max(len(self.blocks), 1)) as advance:
            for wave in ([batch] for batch in batches) if self.weights.is_whole else waves(batches):
                yield from Walk(walk(self.weights, self.forward, wave, (), (), advance)).predictions()

    def walk(
        self,
        batches: Sequence[Batch],
        *,
        before: Collection[str] = (),
        after: Collection[str] = (),
        advance: progress.Advance = lambda _: None,
        overflow: Overflow | None = None,
    ) -> Walk:
        """Take all the batches through the model together, and stop before and after these modules.

        Zip several models' walks to advance them side by side. A weight that is replaced at a stop before its module
        is used at once. `advance` is called `len(batches) * len(blocks)` times, for `progress.steps`.
        """
        return Walk(walk(self.weights, self.forward, batches, set(before), set(after), advance, overflow))

    def forward(self, batch: Batch) -> Prediction:
        """One plain forward pass, with gradients if they are enabled. A streamed model is read again for each."""
        inputs = self._inputs(batch)
        scored = None if batch.scored is None else batch.scored.to(self.device)
        if self.kind == "embedding":
            rows = self._embeddings(inputs, scored)
            return Prediction(batch, rows.float(), torch.arange(len(rows)), is_embedding=True)
        with ExitStack() as undo:
            if self.weights.head and scored is not None:
                hook = partial(_only_scored, getcurrent(), scored)
                undo.enter_context(self.module.get_submodule(self.weights.head).register_forward_pre_hook(hook))
            output = self.module(**inputs)
        return Prediction(batch, *self._logits(batch, output))

    def tap(self, place: Place) -> Tap:
        """From now on the model runs only as far as this place, and jobs on several threads can share it."""
        return Tap(self.weights, place, self._inputs, self.label)

    def generate(self, **arguments: Any) -> Tensor:
        """transformers' own `generate`. `generation.answer` is the way to answer passages."""
        with torch.no_grad():
            output = self.module.generate(**arguments)
        self.weights.leave()
        sequences: Tensor = output if isinstance(output, Tensor) else output["sequences"]
        return sequences

    @contextmanager
    def hooked(self, terms: Mapping[str, Callable[[Tensor, Tensor], Tensor]]) -> Iterator[None]:
        """For a while, each of these modules gives `term(input, output)` in place of its output."""
        with ExitStack() as undo:
            for name, term in terms.items():
                hook = partial(lambda term, _, arguments, output: term(arguments[0], output), term)
                undo.enter_context(self.module.get_submodule(name).register_forward_hook(hook))
            yield

    @contextmanager
    def watched(self, watch: Watch) -> Iterator[None]:
        before, self.weights.watch = self.weights.watch, watch
        try:
            yield
        finally:
            self.weights.watch = before

    @contextmanager
    def with_gradients(self, *, recomputes: bool) -> Iterator[None]:
        """With `recomputes`, each block keeps only its input and runs again on the way back, to the same gradients."""
        self.weights.recomputes = recomputes
        try:
            with torch.enable_grad():
                yield
        finally:
            self.weights.recomputes = False
            self.weights.leave()

    @property
    def fast_dtype(self) -> torch.dtype:
        is_faster = self.widths[0] >= NARROWEST_FOR_BF16 and products.multiplies_bf16(self.device)
        return torch.bfloat16 if is_faster else torch.float32

    @contextmanager
    def fast(self, wanted: bool = True) -> Iterator[None]:
        """For a while, its matrices are multiplied in bf16 if that is faster. Not for figures that a user reads."""
        before = self.weights.product_dtype
        self.weights.product_dtype = self.fast_dtype if wanted else self.weights.dtype
        try:
            yield
        finally:
            self.weights.product_dtype = before

    # Its weights.

    def weight(self, name: str) -> Tensor:
        """A parameter, in its stored type if it is a large matrix. The caller must not change it."""
        return self.weights.weight(name)

    def replace(self, values: Mapping[str, Value]) -> None:
        """Give parameters other values, for good. `tensors.derived.spill` makes a value of a tensor."""
        self.weights.replace(values)

    def load(self, checkpoint: Checkpoint, changes: Mapping[str, Value] | None = None) -> None:
        """Become another checkpoint of the same shapes and config. Only the values that differ are read."""
        self.view = self._view_of(checkpoint)
        self.replace({**self.view.tensors, **(changes or {})})
        self._read_pooling()

    def _inputs(self, batch: Batch) -> dict[str, Any]:
        inputs: dict[str, Any] = batch.inputs(self.text_field("pad_token_id") or 0, self.device)
        return inputs | {"use_cache": False} if self.can_generate else inputs

    def _view_of(self, checkpoint: Checkpoint) -> ModelView:
        view = view_of(self.runner, checkpoint, self.architecture)
        missing = view.missing
        if self.kind == "embedding":  # It uses neither a head nor, for text, BERT's pooler.
            trunk = self.architecture.trunk if self.pooling else ""
            missing = [name for name in missing if name.startswith(trunk) and "pooler." not in name]
        if broken := missing + view.misshapen:
            raise RegraftError(f"{self.label} cannot be run", [f"{name} is missing or misshapen." for name in broken])
        return view

    def _read_pooling(self) -> None:
        names = self.pooling.tensors if self.pooling else ()
        jobs = [Job(load, (self.view.checkpoint.tensors[name], torch.float32), 0) for name in names]
        tensors = self.runner.run(None, jobs, here=True)
        self._pooling_tensors = {name: tensor.to(self.device) for name, tensor in zip(names, tensors, strict=True)}

    def _embeddings(self, inputs: dict[str, Tensor], scored: Tensor | None) -> Tensor:
        module = self.module
        if self.pooling and scored is not None:
            trunk = module.get_encoder() if self.config.is_encoder_decoder else module.base_model
            return self.pooling.embed(trunk(**inputs)[0].float(), scored, self._pooling_tensors)
        if hasattr(module, "get_text_features"):  # CLIP and its like have a tower for each kind of input.
            tower = "text" if scored is not None else "image" if "pixel_values" in inputs else "audio"
            features: Tensor = getattr(module, f"get_{tower}_features")(**inputs).pooler_output
            return features
        output = (module.get_encoder() if self.config.is_encoder_decoder else module)(**inputs)
        names = ["text_embeds", "image_embeds", "embeddings"]
        if scored is None and not self.view.missing:
            names.append("pooler_output")
        if (name := next((name for name in names if output.get(name) is not None), None)) is not None:
            return torch.flatten(output[name], 1)
        states: Tensor = output[0]
        if scored is not None:
            return pooled(states, scored, "mean")
        return states.mean(1) if states.ndim == 3 else states.flatten(2).mean(2)

    def _logits(self, batch: Batch, output: Any) -> tuple[Tensor, Tensor]:
        examples, scored = torch.arange(len(batch.examples)), batch.scored
        if "start_logits" in output and scored is not None:  # The answer's two ends are choices among the tokens.
            ends = torch.stack([output.start_logits, output.end_logits], dim=1).float()
            ends = ends.masked_fill(~scored[:, None].to(ends.device), -torch.inf)
            return ends.flatten(0, 1), examples.repeat_interleave(2)
        name = "logits" if "logits" in output else next((name for name in output if name.endswith("logits")), None)
        if name is None:
            raise RegraftError(f"{self.label} is a {self.architecture.class_name}, which gives no logits to compare.")
        logits: Tensor = output[name].float()
        if self.kind == "classifier":
            if not self.has_binary_labels:
                return logits, examples
            answers = torch.stack([torch.zeros_like(logits), logits], dim=2).flatten(0, 1)
            return answers, examples.repeat_interleave(logits.shape[1])
        if scored is None or logits.ndim != 3:  # A map of classes, as segmentation gives, has them second.
            rows = (logits.movedim(1, -1) if logits.ndim == 4 else logits).flatten(0, -2)
            return rows, examples.repeat_interleave(len(rows) // len(examples))
        owners = scored.nonzero()[:, 0]
        if logits.shape[:2] == (1, len(owners)):
            return logits[0], owners
        return logits[:, -scored.shape[1] :][scored.to(logits.device)], owners


def _only_scored(caller: object, scored: Tensor, _: nn.Module, arguments: tuple[Any, ...]) -> tuple[Tensor] | None:
    """Spare the head the positions that do not count. Other batches' passes have hooks of their own."""
    if getcurrent() is not caller or not arguments or arguments[0].shape[:2] != scored.shape:
        return None
    return (arguments[0][scored][None],)


def model_kind(classes: Classes, checkpoint: Checkpoint) -> ModelKind:
    """What a checkpoint predicts. One that has no class to run it is refused."""
    architecture = classes.own(checkpoint)
    if reason := architecture.unchecked:
        raise RegraftError(f"{checkpoint.label} cannot be run: transformers has no class for it ({reason}).")
    if read_pooling(checkpoint):
        return "embedding"
    model, name = architecture.model, architecture.class_name or ""
    if model.can_generate():
        return "encoder-decoder" if model.config.is_encoder_decoder else "causal"
    if task_type(architecture) == "SEQ_CLS" or re.search("For(Sequence|Image|Audio|Video)Classification", name):
        return "classifier"
    if re.search("ForMaskedLM|LMHead", name) or (name.endswith("ForPreTraining") and architecture.head):
        return "masked"
    return "encoder" if re.search("For[A-Z]", name) else "embedding"


def _generation_config(module: Any, checkpoint: Checkpoint) -> Any:
    if sidefiles.GENERATION_CONFIG not in checkpoint.files:
        return module.generation_config
    return transformers.GenerationConfig.from_dict(dict(checkpoint.json(sidefiles.GENERATION_CONFIG)))
