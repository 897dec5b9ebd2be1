"""A transformers model whose weights come from lazy values: all at once, or one block at a time.

While it streams, a block gets its weights when it is called, and loses them when another block is. A token embedding
gets only the rows that a batch uses, and the head is read a few rows at a time. The rest is small, and stays.
"""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.initialization import no_init_weights

from regraft.engine.job import Job
from regraft.engine.memory import return_freed_memory
from regraft.engine.runner import Runner
from regraft.models.architecture import Architecture
from regraft.models.configs import quietly
from regraft.models.modules import Layer
from regraft.tensors.names import ancestors, owner_of
from regraft.tensors.reader import Reader
from regraft.tensors.value import Value

_HEAD_ELEMENTS = 1 << 22


class StreamedModule:
    def __init__(self, runner: Runner, architecture: Architecture, values: Mapping[str, Value], dtype: str) -> None:
        self.runner, self.values, self.dtype = runner, dict(values), getattr(torch, dtype)
        self.module = _without_weights(architecture, dtype, runner.device)
        self.blocks = list(_blocks(self.module))
        self.head = architecture.head if _is_table(architecture, architecture.head, Layer.LINEAR) else None
        self.is_whole = False
        self.runs_in_jobs = False
        """A job cannot wait for other jobs, so then it reads the weights itself."""
        self._block: str | None = None
        self._tensors: dict[str, Tensor] = {}
        self._in_fp32 = list(self.module._get_dtype_plan(self.dtype))

        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        streamed = [name for name in parameters if name in values and values[name].spec.is_float]
        self._of_block: dict[str, list[str]] = {block: [] for block in self.blocks}
        for name in streamed:
            if block := self.block_of(name):
                self._of_block[block].append(name)
        self._embeddings = [name for name in _token_embeddings(architecture) if not self.block_of(name)]
        tables = [f"{module}.weight" for module in (*self._embeddings, self.head) if module]
        self._streamed = {name for name in streamed if self.block_of(name) or name in tables}
        for name in parameters.keys() - values.keys():
            self._compute(name)
        self._drop(self._streamed)
        self._add_hooks()

    def block_of(self, name: str) -> str | None:
        """The block around a module or a parameter."""
        return next((module for module in ancestors(name) if module in self._of_block), None)

    @property
    def whole_bytes(self) -> int:
        return self._bytes(self.values)

    @property
    def resident_bytes(self) -> int:
        """The size of the weights that stay in memory while the rest streams."""
        return self._bytes(self.values.keys() - self._streamed)

    @property
    def block_bytes(self) -> int:
        return max(map(self._bytes, self._of_block.values()), default=0)

    def hold(self, *, whole: bool) -> None:
        """Read all that stays in memory, and let go of the rest."""
        self.is_whole, self._block = whole, None
        if not whole:
            self._drop(self._streamed)
        self._load([name for name in self.values if whole or name not in self._streamed], "Loading")

    def close(self) -> None:
        """Let go of every weight now. The hooks form cycles, which only a collection would free."""
        self.is_whole, self._block = False, None
        self._drop(list(self._tensors))

    def replace(self, values: Mapping[str, Value]) -> None:
        changed = {name: value for name, value in values.items() if value != self.values[name]}
        present = [name for name in changed if name in self._tensors]
        self.values |= changed
        self._drop(present)
        self._load(present)

    def weight(self, name: str) -> Tensor:
        """A parameter's values, whether or not it is in memory."""
        return self._tensors[name] if name in self._tensors else self.read([name])[name]

    def leave(self, next_module: str = "") -> None:
        """Free the block that is in memory, unless the next module to run is inside it."""
        if self._block and self.block_of(next_module) != self._block:
            self._drop(self._of_block[self._block])
            self._block = None

    def read(self, names: Iterable[str], title: str | None = None) -> dict[str, Tensor]:
        """Names that have one value, as tied weights do, get one tensor."""
        jobs = {name: reading_job(self.values[name], self._dtype_of(name)) for name in names}
        distinct = list(dict.fromkeys(jobs.values()))
        if self.runs_in_jobs:
            tensors = {job: job.function(Reader(self.runner.device), *job.arguments) for job in distinct}
        else:
            tensors = dict(zip(distinct, self.runner.run(title, distinct, here=True), strict=True))
        for job in distinct:
            tensors[job] = tensors[job].to(self.runner.device)
        return {name: tensors[job] for name, job in jobs.items()}

    def _add_hooks(self) -> None:
        for block, names in self._of_block.items():
            self.module.get_submodule(block).register_forward_pre_hook(partial(self._enter, block))
            for owner in set(map(owner_of, names)):
                module = self.module.get_submodule(owner)
                module._parameters = _ReadOnAccess(module._parameters, partial(self._from_outside, owner))
        for name in self._embeddings:
            embedding = self.module.get_submodule(name)
            embedding.forward = partial(self._embed, f"{name}.weight", embedding)
        if self.head:
            head = self.module.get_submodule(self.head)
            head.forward = partial(self._project, f"{self.head}.weight", head)

    def _enter(self, block: str, *_: Any) -> None:
        if not self.is_whole and self._block != block:
            self.leave()
            if self.runner.budget.is_given:
                return_freed_memory()
            self._load(self._of_block[block])
            self._block = block

    def _from_outside(self, owner: str, attribute: str) -> Tensor | None:
        name = f"{owner}.{attribute}"
        return self.weight(name) if name in self._streamed and name not in self._tensors else None

    def _embed(self, name: str, embedding: nn.Embedding, input: Tensor) -> Any:
        if self.is_whole:
            return type(embedding).forward(embedding, input)
        used, ids = input.cpu().unique(return_inverse=True)
        reader = Reader(self.runner.device, self.runner.ledger)
        rows = torch.cat([self._rows(reader, name, row, row + 1) for row in used.tolist()])
        # The class's own forward pass may scale the rows, so it runs on a table of those that are used.
        small = copy.copy(embedding)
        small._parameters, small.padding_idx = {"weight": nn.Parameter(rows, requires_grad=False)}, None
        return type(embedding).forward(small, ids.to(input.device))

    def _project(self, name: str, head: nn.Linear, input: Tensor) -> Tensor:
        """The head's product. A whole model takes it in the same steps, so that it rounds in the same way."""
        if self.is_whole and torch.is_grad_enabled():
            return functional.linear(input, head.weight, head.bias)
        self.leave()
        count, width = self.values[name].spec.shape
        logits, step = input.new_empty(*input.shape[:-1], count), max(_HEAD_ELEMENTS // width, 1)
        reader = Reader(self.runner.device, self.runner.ledger)
        for first in range(0, count, step):
            last = min(first + step, count)
            rows = head.weight[first:last] if self.is_whole else self._rows(reader, name, first, last)
            logits[..., first:last] = functional.linear(input, rows)
        return logits if head.bias is None else logits.add_(head.bias)

    def _rows(self, reader: Reader, name: str, first: int, last: int) -> Tensor:
        width = self.values[name].spec.shape[1]
        rows = self.values[name].read(reader, range(first * width, last * width)).view(-1, width)
        return rows.to(self.runner.device, self._dtype_of(name))

    def _load(self, names: Iterable[str], title: str | None = None) -> None:
        for name, tensor in self.read([name for name in names if name not in self._tensors], title).items():
            self._tensors[name] = tensor
            self._set(name, tensor)

    def _drop(self, names: Iterable[str]) -> None:
        """What stands in has the right shape, dtype and device, which models ask for, and values that cannot pass."""
        absent = torch.full((), torch.nan, dtype=self.dtype, device=self.runner.device)
        for name in names:
            self._tensors.pop(name, None)
            self._set(name, absent.expand(self.values[name].spec.shape))

    def _set(self, name: str, tensor: Tensor) -> None:
        module, attribute = self.module.get_submodule(owner_of(name)), name.rpartition(".")[2]
        if attribute in module._parameters:  # `setattr` would first ask for the old one, and so have it read.
            module._parameters[attribute] = nn.Parameter(tensor, requires_grad=False)
        else:
            setattr(module, attribute, tensor)

    def _compute(self, name: str) -> None:
        """A parameter that a checkpoint may lack is one that its class computes, such as sinusoidal positions."""
        shape = self.module.get_parameter(name).shape
        self._set(name, torch.zeros(shape, dtype=self.dtype))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            self.module._init_weights(self.module.get_submodule(owner_of(name)))
        self._set(name, self.module.get_parameter(name).to(self.runner.device))

    def _dtype_of(self, name: str) -> torch.dtype:
        spec = self.values[name].spec
        if not spec.is_float:
            return spec.torch_dtype
        return torch.float32 if any(re.search(pattern, name) for pattern in self._in_fp32) else self.dtype

    def _bytes(self, names: Iterable[str]) -> int:
        return sum(value.spec.numel for value in {self.values[name] for name in names}) * int(self.dtype.itemsize)


class _ReadOnAccess(dict[str, Any]):
    """A module's parameters. A few classes use a block's weight without calling the block, and it is read for them."""

    def __init__(self, parameters: Mapping[str, Any], read: Callable[[str], Tensor | None]) -> None:
        super().__init__(parameters)
        self._read = read

    def __getitem__(self, attribute: str) -> Any:
        tensor = self._read(attribute)
        return super().__getitem__(attribute) if tensor is None else tensor


def reading_job(value: Value, dtype: torch.dtype) -> Job[Tensor]:
    return Job(_read, (value, dtype), value.spec.nbytes)


def _read(reader: Reader, value: Value, dtype: torch.dtype) -> Tensor:
    flat = torch.empty(value.spec.numel, dtype=dtype)
    for block in value.spec.blocks():
        flat[block.start : block.stop] = value.read(reader, block)
    return flat.view(value.spec.shape)


def _without_weights(architecture: Architecture, dtype: str, device: str) -> Any:
    """The model with its parameters on the meta device. Its buffers are real, since no checkpoint holds them all."""
    skeleton = architecture.model
    on_meta = nn.modules.module.register_module_parameter_registration_hook(_to_meta)
    with on_meta, no_init_weights(), quietly(), torch.random.fork_rng(devices=[]):
        model = type(skeleton)._from_config(copy.deepcopy(skeleton.config), dtype=dtype, attn_implementation=None)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    return model.eval()


def _to_meta(module: nn.Module, name: str, parameter: Tensor) -> Any:
    return nn.Parameter(parameter.to("meta"), requires_grad=False)


def _blocks(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The members of the outermost lists of modules."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield prefix + name
        else:
            yield from _blocks(child, f"{prefix}{name}.")


def _is_table(architecture: Architecture, name: str | None, layer: Layer) -> bool:
    module = architecture.modules.get(name or "")
    return bool(name and module and module.layer is layer and module.standard and module.called)


def _token_embeddings(architecture: Architecture) -> list[str]:
    rows = architecture.shapes.get(f"{architecture.embedding}.weight", ())[:1]
    return [
        name
        for name in architecture.modules
        if _is_table(architecture, name, Layer.EMBEDDING) and architecture.shapes[f"{name}.weight"][:1] == rows
    ]
