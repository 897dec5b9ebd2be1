"""What text shows about a model's layers: the inputs that they see, and how much their outputs matter."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from regraft.engine import progress
from regraft.models.modules import Layer
from regraft.models.running.examples import Batch
from regraft.models.running.model import RunningModel
from regraft.models.running.walk import Prediction, Stop
from regraft.tensors.names import owner_of

_PANEL = 192


@dataclass(eq=False)
class Moment:
    total: Tensor
    """Σ xxᵀ over the tokens, in fp32. An embedding's is its diagonal, and a stack of experts has one for each."""
    tokens: Tensor
    """How many rows were summed, for each expert of a stack."""

    @property
    def mean(self) -> Tensor:
        count = self.tokens.clamp(min=1).to(self.total.device)
        return self.total / (count[:, None, None] if count.ndim else count)


def input_moments(
    model: RunningModel,
    batches: Sequence[Batch],
    modules: Collection[str],
    title: str | None = "Reading the text",
    predicted: Callable[[Prediction], None] | None = None,
) -> Iterator[dict[str, Moment]]:
    """The second moments of these modules' inputs, one block at a time, by the names of their weights.

    The modules are linear layers, embeddings or `fused_experts`. Those that share their inputs share one `Moment`, and
    those that the text never reaches, such as a vision tower's, are left out. What lies between blocks, as the head
    does, comes as a block of its own. Open the model with `inside_blocks`, and `moment_bytes` beside it.
    `predicted` is given each batch's prediction from the same pass, at the end.
    """
    moments: dict[str, Moment] = {}
    block, latest = None, None
    with progress.steps(title, len(batches) * max(len(model.blocks), 1)) as advance:
        walk = model.walk(batches, before=modules, advance=advance)
        for stop in walk:
            if moments and model.block_of(stop.name) != block:
                yield moments
                moments, latest = {}, None
            block, name = model.block_of(stop.name), f"{stop.name}.weight"
            if stop.name in model.fused_experts:
                _add_experts(moments, stop)
                latest = None
            elif stop.repeats_inputs and latest and not isinstance(stop.module, nn.Embedding):
                moments[name] = latest
            else:
                latest = _add(moments, name, stop)
        if moments:
            yield moments
        if predicted:
            for prediction in walk.predictions():
                predicted(prediction)


def moment_bytes(model: RunningModel, modules: Collection[str]) -> int:
    """The most that one block's moments take."""
    sizes: dict[str | None, int] = {}
    wanted = set(modules)
    for name, shape in model.architecture.shapes.items():
        module = model.architecture.modules[owner_of(name)]
        if owner_of(name) in wanted and len(shape) > 1 and not name.endswith("bias"):
            is_transposed = module.transposed or module.layer is Layer.CONV1D
            count = shape[0] if len(shape) == 3 else 1
            block = model.block_of(name)
            sizes[block] = sizes.get(block, 0) + 4 * count * shape[-2 if is_transposed else -1] ** 2
    return max(sizes.values(), default=0)


def output_sensitivities(
    model: RunningModel, batches: Sequence[Batch], modules: Collection[str], seed: int
) -> dict[str, Tensor]:
    """The diagonal of the Fisher information at each module's output, for each token. The model must be whole.

    An error e in that output then costs about Σ fisher · e² / 2 of KL divergence, whichever module it is in.
    """
    sums: dict[str, Tensor] = {}

    def watch(name: str, _: Tensor, output: Any) -> Any:
        if isinstance(output, Tensor) and output.is_floating_point():
            output.requires_grad_().register_hook(partial(add, name))
        return output

    def add(name: str, gradient: Tensor) -> None:  # No gradient reaches padding.
        sums[name] = sums.get(name, 0) + gradient.float().square().flatten(0, -2).sum(0)

    generator = torch.Generator().manual_seed(seed)
    hooks = {name: partial(watch, name) for name in modules}
    with model.hooked(hooks), torch.enable_grad(), progress.steps("Weighing the layers", len(batches)) as advance:
        for batch in batches:
            logits = model.forward(batch).rows
            draws = torch.rand(len(logits), 1, generator=generator).to(logits.device)
            drawn = logits.detach().softmax(-1).cumsum_(-1).lt_(draws).sum(-1).long().clamp_(max=logits.shape[1] - 1)
            if logits.requires_grad:
                functional.cross_entropy(logits, drawn, reduction="sum").backward()
            advance(1)
    tokens = sum(batch.tokens for batch in batches)
    return {name: total / tokens for name, total in sums.items()}


def _add(moments: dict[str, Moment], name: str, stop: Stop) -> Moment | None:
    inputs = (call.inputs() for call in stop.calls if call.arguments)
    if isinstance(stop.module, nn.Embedding):
        ids = torch.cat([rows.flatten().cpu() for rows in inputs])
        counts = ids.bincount(minlength=stop.module.num_embeddings).float()
        earlier = moments.get(name, Moment(torch.zeros(()), torch.tensor(0)))
        moments[name] = Moment(earlier.total + counts, earlier.tokens + len(ids))
        return None
    for rows in inputs:
        rows = rows.reshape(-1, rows.shape[-1]).float()
        if name not in moments:
            moments[name] = Moment(rows.new_zeros(rows.shape[1], rows.shape[1]), torch.tensor(0))
        add_lower_gram(moments[name].total, rows)
        moments[name].tokens += len(rows)
    if name in moments:
        mirror(moments[name].total)
    return moments.get(name)


def _add_experts(moments: dict[str, Moment], stop: Stop) -> None:
    """The first matrix of each expert sees the tokens that are routed to it, and the second what the first gives."""
    experts: Any = stop.module
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    weights = getattr(experts, first)
    states, routes = (torch.cat([call.inputs(argument) for call in stop.calls]) for argument in (0, 1))
    for index, weight in enumerate(weights):
        rows = states[routes.eq(index).any(-1)]
        inner = rows @ (weight if experts.is_transposed else weight.T)
        if experts.has_bias:
            inner += getattr(experts, f"{first}_bias")[index]
        inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
        for parameter, inputs in ((first, rows.float()), ("down_proj", inner.float())):
            name, width = f"{stop.name}.{parameter}", inputs.shape[1]
            if name not in moments:
                tokens = torch.zeros(len(weights), dtype=torch.int64)
                moments[name] = Moment(inputs.new_zeros(len(weights), width, width), tokens)
            moments[name].total[index].addmm_(inputs.T, inputs)
            moments[name].tokens[index] += len(inputs)


def add_lower_gram(total: Tensor, rows: Tensor) -> None:
    """Add the lower triangle of rowsᵀ·rows, for little over half the work of the whole. `mirror` completes it."""
    panel = max(_PANEL, len(total) // 8)
    for first in range(0, len(total), panel):
        last = first + panel
        total[first:last, :last].addmm_(rows[:, first:last].T, rows[:, :last])


def mirror(total: Tensor) -> None:
    total.tril_().add_(total.tril(-1).T)
