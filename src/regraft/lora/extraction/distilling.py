"""One pass of gradient descent on the factors, towards the fine-tune's predictions.

Each layer's factors are fitted alone. Trained together, they learn to make up for one another's errors.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from regraft.engine import progress
from regraft.models.running.live import Example, LiveModel
from regraft.tensors.names import owner_of

Pair = tuple[Tensor, Tensor]
"""A layer's A and B."""

_JUDGING_SHARE = 10  # One example in this many decides whether the pass helped.
# A step, relative to a factor's size, if the factors had so far achieved nothing. It shrinks with what is left to gain.
_STEP = 0.055
_WARM_UP_STEPS = 4


def distil(
    live: LiveModel, weights: Mapping[str, Tensor], start: Mapping[str, Pair], examples: list[Example]
) -> dict[str, Pair] | None:
    """Better factors for these modules, or None if training did not improve on them.

    `live` is the fine-tune. With `weights` in place of its own, and the factors added, it is the adapted model.
    """
    factors = {name: (a.clone().requires_grad_(), b.clone().requires_grad_()) for name, (a, b) in sorted(start.items())}
    kept = max(len(examples) // _JUDGING_SHARE, 1)
    judging, training = examples[:kept], examples[kept:]
    with torch.no_grad():
        wanted = [live.logits(example).log_softmax(-1) for example in judging]

    @torch.no_grad()
    def judged(active: Mapping[str, Pair]) -> float:
        with _adapted(live, weights, active):
            return sum(float(_divergence(live, *pair)) for pair in zip(judging, wanted, strict=True))

    before = judged(factors)
    if not (before > 0 and training):
        return None
    step = _STEP * math.sqrt(before / max(judged({}), before))
    tensors = [tensor for pair in factors.values() for tensor in pair]
    groups = [{"params": [own], "lr": step * float(own.detach().square().mean().sqrt())} for own in tensors]
    optimizer = torch.optim.Adam(groups, betas=(0.8, 0.99))
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda done: min((done + 1) / _WARM_UP_STEPS, 1 - done / len(training))
    )
    with progress.steps("Tuning the factors together", len(training)) as advance:
        for example in training:
            with torch.no_grad():
                target = live.logits(example).log_softmax(-1)
            with _adapted(live, weights, factors), torch.enable_grad():
                _divergence(live, example, target).backward()
            # Every passage gets an equal say, however badly it is predicted.
            nn.utils.clip_grad_norm_(tensors, max_norm=1e-2)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            advance(1)
    return {name: (a.detach(), b.detach()) for name, (a, b) in factors.items()} if judged(factors) < before else None


def _divergence(live: LiveModel, example: Example, wanted: Tensor) -> Tensor:
    return (wanted.exp() * (wanted - live.logits(example).log_softmax(-1))).nan_to_num(0).sum(-1).mean()


@contextmanager
def _adapted(live: LiveModel, weights: Mapping[str, Tensor], factors: Mapping[str, Pair]) -> Iterator[None]:
    with ExitStack() as undo:
        for name, weight in weights.items():
            module, attribute = live.model.get_submodule(owner_of(name)), name.rpartition(".")[2]
            own = getattr(module, attribute)
            undo.callback(setattr, module, attribute, own)
            setattr(module, attribute, nn.Parameter(weight, False) if isinstance(own, nn.Parameter) else weight)
        for name, pair in factors.items():
            undo.enter_context(live.model.get_submodule(name).register_forward_hook(_adding(*pair)))
        yield


def _adding(a: Tensor, b: Tensor) -> Callable[..., Tensor]:
    def hook(module: nn.Module, arguments: tuple[Any, ...], output: Tensor) -> Tensor:
        return output.add((arguments[0].float() @ a.T @ b.T).to(output.dtype))

    return hook
