"""What a running model shows about its layers: the inputs that they see, and how much their outputs matter."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from regraft.engine import progress
from regraft.models.running.live import Example, LiveModel

GROUP_BYTES = 512_000_000
"""The most memory that second moments take at one time, unless one alone is larger."""


@dataclass(frozen=True)
class Site:
    """A module to watch."""

    inputs: int
    outputs: int
    is_embedding: bool

    @property
    def nbytes(self) -> int:
        return 4 * self.inputs ** (1 if self.is_embedding else 2)


class _Enough(Exception):
    """Ends a forward pass once every module of interest has been reached."""


def input_moments(
    live: LiveModel, sites: Mapping[str, Site], examples: list[Example]
) -> Iterator[list[tuple[list[str], Tensor]]]:
    """The mean of xxᵀ over the tokens, for one group of layers after another.

    Each moment comes with the modules that share its input. An embedding's is diagonal: the tokens' frequencies.
    Modules that the text never reaches, such as a vision tower's, are left out.
    """
    sharing, calls = _trace(live, sites, examples[0])
    groups: list[list[list[str]]] = [[]]
    for modules in sharing:
        used = sum(sites[other[0]].nbytes for other in groups[-1])
        if groups[-1] and used + sites[modules[0]].nbytes > GROUP_BYTES:
            groups.append([])
        groups[-1].append(modules)
    for number, group in enumerate(filter(None, groups), 1):
        title = "Reading the text" + f" ({number} of {len(groups)})" * (len(groups) > 1)
        moments = _accumulate(live, {modules[0]: sites[modules[0]] for modules in group}, calls, examples, title)
        yield [(modules, moments.pop(modules[0])) for modules in group]


def output_sensitivities(
    live: LiveModel, sites: Mapping[str, Site], examples: list[Example], seed: int
) -> dict[str, Tensor]:
    """The diagonal of the Fisher information at each module's output.

    An error e in that output then costs about Σ fisher · e² / 2 of KL divergence, whichever module it is in.
    """
    sums: dict[str, Tensor] = {}

    def watch(name: str, inputs: Tensor, output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point() and output.shape[-1] == sites[name].outputs:
            output.requires_grad_().register_hook(lambda gradient: add(name, gradient))

    def add(name: str, gradient: Tensor) -> None:
        sums[name] = sums.get(name, 0) + gradient.float().square().flatten(0, -2).sum(0)

    generator = torch.Generator().manual_seed(seed)
    with _watching(live, sites, watch), progress.steps("Weighing the layers", len(examples)) as advance:
        for example in examples:
            with torch.enable_grad():
                logits = live.logits(example)
                drawn = torch.multinomial(logits.detach().softmax(-1).cpu(), 1, generator=generator)
                loss = torch.nn.functional.cross_entropy(logits, drawn.view(-1).to(logits.device), reduction="sum")
                if loss.requires_grad:
                    loss.backward()
            advance(1)
    return sums


@torch.no_grad()
def _trace(live: LiveModel, sites: Mapping[str, Site], example: Example) -> tuple[list[list[str]], list[str]]:
    """The modules that are given the same tensors, and the order of all calls."""
    seen: dict[str, list[Tensor]] = {}
    calls = []

    def watch(name: str, inputs: Tensor, output: Any) -> None:
        if sites[name].is_embedding or inputs.shape[-1:] == (sites[name].inputs,):
            seen.setdefault(name, []).append(inputs)
            calls.append(name)

    with _watching(live, sites, watch):
        live.run(Example({name: ids[:16] for name, ids in example.inputs.items()}))
    sharing: dict[tuple[int, ...], list[str]] = {}
    for name, tensors in seen.items():
        sharing.setdefault((sites[name].inputs, *map(id, tensors)), []).append(name)
    return list(sharing.values()), calls


@torch.no_grad()
def _accumulate(
    live: LiveModel, sites: Mapping[str, Site], calls: list[str], examples: list[Example], title: str
) -> dict[str, Tensor]:
    sums = {
        name: torch.zeros(
            (site.inputs,) * (1 if site.is_embedding else 2), dtype=torch.float32, device=live.model.device
        )
        for name, site in sites.items()
    }
    counts = dict.fromkeys(sites, 0)
    expected, remaining = sum(name in sites for name in calls), 0

    def watch(name: str, inputs: Tensor, output: Any) -> None:
        nonlocal remaining
        if sites[name].is_embedding:
            rows = inputs.flatten()
            sums[name] += torch.bincount(rows, minlength=sites[name].inputs)
        else:
            rows = inputs.reshape(-1, sites[name].inputs).float()
            sums[name].addmm_(rows.T, rows)
        counts[name] += len(rows)
        if not (remaining := remaining - 1):
            raise _Enough

    with _watching(live, sites, watch), progress.steps(title, len(examples)) as advance:
        for example in examples:
            remaining = expected
            with suppress(_Enough):
                live.run(example)
            advance(1)
    return {name: total.div_(max(counts[name], 1)) for name, total in sums.items()}


@contextmanager
def _watching(live: LiveModel, sites: Mapping[str, Site], watch: Callable[[str, Tensor, Any], None]) -> Iterator[None]:
    def hook_for(name: str) -> Callable[..., None]:
        def hook(module: torch.nn.Module, arguments: tuple[Any, ...], output: Any) -> None:
            if arguments and isinstance(arguments[0], Tensor):
                watch(name, arguments[0], output)

        return hook

    with ExitStack() as hooks:
        for name in sites:
            hooks.enter_context(live.model.get_submodule(name).register_forward_hook(hook_for(name)))
        yield
