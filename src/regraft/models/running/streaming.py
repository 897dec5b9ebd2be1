"""A transformers model whose weights come from lazy values: all at once, or one block at a time.

While it streams, a block gets its weights when it is called, and loses them when another block is. A token embedding
gets only the rows that a batch uses, and the head is read a few rows at a time. The rest is small, and stays.

The large matrices stay in their stored type, out of sight of the model's own code, which computes in one type alone.
"""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.initialization import no_init_weights

from regraft.engine.job import Job
from regraft.engine.memory import return_freed_memory
from regraft.engine.runner import Runner
from regraft.models.architecture import Architecture
from regraft.models.modules import Layer
from regraft.models.running.experts import Stack, is_stack
from regraft.models.running.products import linear
from regraft.tensors.loading import load, write_out
from regraft.tensors.names import ancestors, owner_of
from regraft.tensors.reader import Reader
from regraft.tensors.value import Ref, Value

Watch = Callable[[str, Tensor, Tensor], None]
_HEAD_ELEMENTS = 1 << 23


class StreamedModule:
    def __init__(self, runner: Runner, architecture: Architecture, values: Mapping[str, Value], dtype: str) -> None:
        self.runner, self.values, self.dtype = runner, dict(values), getattr(torch, dtype)
        self.module = _without_weights(architecture, dtype, runner.device)
        self.blocks = list(_blocks(self.module))
        self.head = architecture.head if _is_table(architecture, architecture.head, Layer.LINEAR) else None
        self.stacks = {
            name: Stack(name, module, self.weight, self._product)
            for name, module in self.module.named_modules()
            if is_stack(module)
        }
        self.is_whole = False
        self.product_dtype = self.dtype
        """That in which the large matrices are multiplied."""
        self.recomputes = False
        """Whether a backward pass runs each block again, so that only the blocks' inputs are kept for it."""
        self.watch: Watch = lambda *_: None
        """It is shown each large matrix's name, inputs and outputs."""
        self.gains: Mapping[str, Tensor] = {}
        """For some of the blocks' matrices, a factor on each output. A stack has a row of them for each expert."""
        self.pauses: set[tuple[str, bool]] = set()
        """The modules at which walks can pause, each with whether that is after the call."""
        self.runs_in_jobs = False
        """A job cannot wait for other jobs, so then it reads the weights itself."""
        self._block: str | None = None
        self._tensors: dict[str, Tensor] = {}
        self._pinned: Mapping[str, Tensor] = {}
        self._written: dict[Value, Ref] = {}
        self._in_fp32 = list(self.module._get_dtype_plan(self.dtype))

        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        streamed = [name for name in parameters if name in values and values[name].spec.is_float]
        self._of_block: dict[str, list[str]] = {block: [] for block in self.blocks}
        for name in streamed:
            if block := self.block_of(name):
                self._of_block[block].append(name)
        embeddings = [name for name in _token_embeddings(architecture) if not self.block_of(name)]
        tables = {f"{module}.weight" for module in (*embeddings, self.head) if module}
        self._streamed = {name for name in streamed if self.block_of(name) or name in tables}
        linear_layers = {
            name: module.transposed
            for name, module in architecture.modules.items()
            if module.is_linear and module.called and self.block_of(name) and f"{name}.weight" in self._streamed
            if not self._wants_fp32(f"{name}.weight")
        }
        self._as_stored = tables | {f"{name}.weight" for name in linear_layers}
        self._as_stored |= {name for stack in self.stacks.values() for name in stack.matrices}
        for name in parameters.keys() - values.keys():
            self._compute(name)
        self._drop(self._streamed)
        self._take_over(linear_layers, embeddings)

    def block_of(self, name: str) -> str | None:
        """The block around a module or a parameter."""
        return next((module for module in ancestors(name) if module in self._of_block), None)

    @property
    def whole_bytes(self) -> int:
        return self.bytes_of(self.values)

    @property
    def resident_bytes(self) -> int:
        """The size of the weights that stay in memory while the rest streams."""
        return self.bytes_of(self.values.keys() - self._streamed)

    @property
    def block_bytes(self) -> int:
        return max(map(self.bytes_of, self._of_block.values()), default=0)

    def bytes_of(self, names: Iterable[str]) -> int:
        return sum(value.spec.numel * dtype.itemsize for value, dtype in map(self._source, self._distinct(names)))

    def hold(self, *, whole: bool) -> None:
        """Read all that stays in memory, and let go of the rest."""
        self.is_whole, self._block = whole, None
        if not whole:
            self._drop(self._streamed)
        self._load([name for name in self.values if whole or name not in self._streamed])

    def expand(self) -> None:
        """From now on every matrix is a parameter of the model's own type, as code from outside expects."""
        self._drop(self._as_stored & self._tensors.keys())
        self._as_stored = set()

    def write_out(self, folder: Path, *, only_head: bool = False) -> None:
        """Compute the weights that are in no file yet, so that reading them again and again costs little."""
        for value in self._written.keys() - self.values.values():
            self._written.pop(value).file.path.unlink()
        wanted = (value for name, value in self.values.items() if not only_head or name == f"{self.head}.weight")
        jobs = {value: Job(write_out, (value, folder), 0) for value in wanted if not isinstance(value, Ref)}
        jobs = {value: job for value, job in jobs.items() if value not in self._written}
        self._written |= zip(jobs, self.runner.run(None, list(jobs.values()), here=True), strict=True)

    def close(self) -> None:
        """Let go of every weight now. The hooks form cycles, which only a collection would free."""
        self.is_whole, self._block = False, None
        self._drop(list(self._tensors))
        while self._written:
            self._written.popitem()[1].file.path.unlink(missing_ok=True)

    def replace(self, values: Mapping[str, Value]) -> None:
        changed = {name: value for name, value in values.items() if value != self.values[name]}
        present = [name for name in changed if name in self._tensors]
        self.values |= changed
        self._drop(present)
        self._load(present)

    def pin(self, tensors: Mapping[str, Tensor]) -> None:
        """These stand in for small parameters, such as a norm's, until the next call. Gradients reach them."""
        names, self._pinned = {*self._pinned, *tensors}, tensors
        for name in names:
            self._set(name, self._tensors.get(name))

    def weight(self, name: str) -> Tensor:
        """A parameter's values, whether or not it is in memory. A large matrix is in its stored type."""
        return self._tensors[name] if name in self._tensors else self.read([name])[name]

    def leave(self, next_module: str = "") -> None:
        """Free the block that is in memory, unless the next module to run is inside it."""
        if self._block and self.block_of(next_module) != self._block:
            self._drop(self._of_block[self._block])
            self._block = None

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Names that have one value, as tied weights do, get one tensor."""
        jobs = {name: Job(load, self._source(name), 0) for name in names}
        distinct = list(dict.fromkeys(jobs.values()))
        if self.runs_in_jobs:
            tensors = {job: job.function(Reader(self.runner.device), *job.arguments) for job in distinct}
        else:
            tensors = dict(zip(distinct, self.runner.run(None, distinct, here=True), strict=True))
        for job in distinct:
            tensors[job] = tensors[job].to(self.runner.device)
        return {name: tensors[job] for name, job in jobs.items()}

    def _take_over(self, linear_layers: Mapping[str, bool], embeddings: Iterable[str]) -> None:
        find = self.module.get_submodule
        for block, names in self._of_block.items():
            find(block).forward = partial(self._run_block, block, find(block).forward)
            for owner in set(map(owner_of, names)):
                find(owner)._parameters = _ReadOnAccess(find(owner)._parameters, partial(self._from_outside, owner))
        for name, is_transposed in linear_layers.items():
            find(name).forward = partial(self._multiply, f"{name}.weight", find(name), is_transposed)
        for name, stack in self.stacks.items():
            find(name).forward = stack.forward
        for name in embeddings:
            find(name).forward = partial(self._embed, f"{name}.weight", find(name))
        if self.head:
            find(self.head).forward = partial(self._project, f"{self.head}.weight", find(self.head))

    def _run_block(self, block: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            if not self.is_whole and self._block != block:
                self.leave()
                if self.runner.budget.is_given:
                    return_freed_memory()
                self._load(self._of_block[block])
                self._block = block
            return forward(*args, **kwargs)

        if self.recomputes and torch.is_grad_enabled():
            return checkpoint(run, use_reentrant=False, preserve_rng_state=False)
        return run()

    def _from_outside(self, owner: str, attribute: str) -> Tensor | None:
        name = f"{owner}.{attribute}"
        is_absent = name in self._streamed and name not in self._tensors and name not in self._pinned
        return self.weight(name) if is_absent and name not in self._as_stored else None

    def _multiply(self, name: str, layer: nn.Linear, is_transposed: bool, input: Tensor) -> Tensor:
        output = self._product(name, input, self.weight(name).T if is_transposed else self.weight(name))
        return (output if layer.bias is None else output + layer.bias).to(self.dtype)

    def _product(self, name: str, inputs: Tensor, matrix: Tensor, expert: int | None = None) -> Tensor:
        self.watch(name, inputs, output := linear(inputs, matrix, self.product_dtype))
        if (gains := self.gains.get(name)) is None:
            return output
        return output * (gains if expert is None else gains[expert])

    def _embed(self, name: str, embedding: nn.Embedding, input: Tensor) -> Any:
        used, ids = input.cpu().unique(return_inverse=True)
        if self.is_whole:
            rows = self._tensors[name][used.to(input.device)]
        else:
            reader, value = Reader(self.runner.device, self.runner.ledger), self._source(name)[0]
            width = value.spec.shape[1]
            rows = torch.stack([value.read(reader, range(at * width, (at + 1) * width)).cpu() for at in used.tolist()])
        # The class's own forward pass may scale the rows, so it runs on a table of those that are used.
        small = copy.copy(embedding)
        small._parameters = {"weight": nn.Parameter(rows.to(input.device, self.dtype), requires_grad=False)}
        small.padding_idx = None
        self.watch(name, input, output := type(embedding).forward(small, ids.to(input.device)))
        return output

    def _project(self, name: str, head: nn.Linear, input: Tensor) -> Tensor:
        """The head's product. A whole model takes it in the same steps, so that it rounds in the same way."""
        self.leave()
        (value, dtype), reader = self._source(name), Reader(self.runner.device, self.runner.ledger)
        count, width = value.spec.shape
        step, parts = max(_HEAD_ELEMENTS // value.spec.block_size, 1) * value.spec.block_size // width or 1, []
        for first in range(0, count, step):
            if self.is_whole:
                rows = self._tensors[name][first : first + step]
            else:
                span = range(first * width, min(first + step, count) * width)
                rows = load(reader, value, dtype, span).view(-1, width).to(input.device)
            parts.append(linear(input, rows, self.product_dtype))
        self.runner.ledger.update(reader.hashed)
        self.watch(name, input, logits := torch.cat(parts, dim=-1))
        return (logits if head.bias is None else logits + head.bias).to(self.dtype)

    def _load(self, names: Iterable[str]) -> None:
        for name, tensor in self.read([name for name in names if name not in self._tensors]).items():
            self._tensors[name] = tensor
            if name not in self._as_stored:
                self._set(name, tensor)

    def _drop(self, names: Iterable[str]) -> None:
        for name in names:
            if self._tensors.pop(name, None) is None or name not in self._as_stored:
                self._set(name, None)

    def _set(self, name: str, tensor: Tensor | None) -> None:
        """What stands in for None has the shape, dtype and device that models ask for, and values that cannot pass."""
        module, attribute = self.module.get_submodule(owner_of(name)), name.rpartition(".")[2]
        if tensor is None:
            absent = torch.full((), torch.nan, dtype=self.dtype, device=self.runner.device)
            tensor = absent.expand(self.values[name].spec.shape)
        if attribute in module._parameters:  # `setattr` would first ask for the old one, and so have it read.
            pinned = self._pinned.get(name)
            module._parameters[attribute] = nn.Parameter(tensor, requires_grad=False) if pinned is None else pinned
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

    def _source(self, name: str) -> tuple[Value, torch.dtype]:
        """Where a parameter is read from, and the type that it is held in."""
        value = self.values[name]
        if not value.spec.is_float or (name in self._as_stored and value.spec.itemsize <= self.dtype.itemsize):
            dtype = value.spec.torch_dtype
        else:
            dtype = torch.float32 if self._wants_fp32(name) else self.dtype
        return self._written.get(value, value) if self._written else value, dtype

    def _wants_fp32(self, name: str) -> bool:
        return self.dtype != torch.float32 and any(re.search(pattern, name) for pattern in self._in_fp32)

    def _distinct(self, names: Iterable[str]) -> Iterable[str]:
        return {self.values[name]: name for name in names}.values()


class _ReadOnAccess(dict[str, Any]):
    """A module's parameters. A few classes use a block's weight without calling the block, and it is read for them."""

    def __init__(self, parameters: Mapping[str, Any], read: Callable[[str], Tensor | None]) -> None:
        super().__init__(parameters)
        self._read = read

    def __getitem__(self, attribute: str) -> Any:
        tensor = self._read(attribute)
        return super().__getitem__(attribute) if tensor is None else tensor


def _without_weights(architecture: Architecture, dtype: str, device: str) -> Any:
    """The model with its parameters on the meta device. Its buffers are real, since no checkpoint holds them all."""
    skeleton = architecture.model
    on_meta = nn.modules.module.register_module_parameter_registration_hook(_to_meta)
    with on_meta, no_init_weights(), torch.random.fork_rng(devices=[]):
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
