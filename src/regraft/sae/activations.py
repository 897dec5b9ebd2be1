"""Reading a model's activations where an SAE reads them. This is the only part of the `sae` commands that runs one."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine import progress
from regraft.errors import RegraftError
from regraft.models.running.examples import WAVE_TOKENS, Batch, Example
from regraft.models.running.memory import open_running, streaming_bytes
from regraft.models.running.model import RunningModel
from regraft.models.running.sites import Site
from regraft.models.running.taps import Tap, find_place
from regraft.models.vocabulary import Vocabulary
from regraft.sae.arguments import SaeFiles
from regraft.sae.autoencoder import Sae, fingerprint_of
from regraft.sae.layout import SaeLayout
from regraft.sae.windows import Ids, WindowCodec, slices
from regraft.tensors.spec import main_dtype
from regraft.tensors.value import Value
from regraft.workspace import Workspace

OUTLIER_FACTOR = 10
"""A token whose norm is more than this many times the median is an attention sink, and fires nearly everything."""
# Up to this many parameters a model runs in fp32, which is exact and on most CPUs faster.
_FP32_UP_TO = 2_000_000_000
_LOADING = threading.Lock()


class Activations(NamedTuple):
    """Windows, padded on the right. All but `hidden` are [windows, positions]."""

    ids: Tensor
    hidden: Tensor
    norms: Tensor
    is_real: Tensor
    is_ordinary: Tensor
    """Neither padding nor a special token."""

    def counted(self, median_norm: float) -> Tensor:
        return self.is_ordinary & (self.norms <= OUTLIER_FACTOR * median_norm)


@dataclass(frozen=True, eq=False)
class HookedModel:
    """A model that stops where an SAE reads, together with that SAE."""

    model: RunningModel
    codec: WindowCodec
    tap: Tap
    sae: Sae
    sae_label: str
    sae_fingerprint: str
    device: str

    @property
    def longest(self) -> int:
        """The most tokens that the model takes after the start token."""
        return (self.model.longest_input or sys.maxsize) - len(self.codec.start)

    def read(self, windows: Sequence[Ids], batch_size: int) -> Iterator[Activations]:
        """Batch by batch. Each window is run alone, after the start token."""
        groups = [windows[part] for part in slices(len(windows), batch_size)]
        for group, states in zip(groups, self.tap.read(map(self._batch, groups)), strict=True):
            hidden = self._fitted(states[:, len(self.codec.start) :]).float().contiguous()
            length = hidden.shape[1]
            rows = [[*window, *[self.codec.pad] * (length - len(window))] for window in group]
            ids = torch.tensor(rows, dtype=torch.int64, device=self.device)
            is_real = torch.arange(length, device=self.device) < ids.new_tensor([*map(len, group)])[:, None]
            is_special = torch.isin(ids, ids.new_tensor(sorted(self.codec.vocabulary.special)))
            yield Activations(ids, hidden, self.sae.seen(hidden).norm(dim=2), is_real, is_real & ~is_special)

    def sample(self, windows: Sequence[Ids], batch_size: int) -> tuple[Tensor, float]:
        """The activations of the tokens that count, and the median norm."""
        batches = list(self.read(windows, batch_size))
        norms = torch.cat([batch.norms[batch.is_ordinary] for batch in batches] or [torch.zeros(0)])
        if not len(norms):
            raise RegraftError(f"The text has no ordinary tokens: to {self.model.label}, all are special or unknown.")
        if not (median := norms.median()).isfinite():
            raise RegraftError(f"{self.model.label} gives NaN or infinite activations at {self.tap.place.name}.")
        return torch.cat([batch.hidden[batch.counted(float(median))] for batch in batches]), float(median)

    def _fitted(self, hidden: Tensor) -> Tensor:
        layout, width = self.sae.layout, hidden.shape[2]
        if layout.head is not None and not width % layout.width and layout.head < width // layout.width:
            return hidden.narrow(2, layout.head * layout.width, layout.width)
        if width != layout.width:
            raise RegraftError(
                f"{self.sae_label} reads vectors of width {layout.width:,}, but {self.tap.place.name} in "
                f"{self.model.label} has width {width:,}. Check the model, and --layer or --module.{trained_on(layout)}"
            )
        return hidden

    def _batch(self, windows: Sequence[Ids]) -> Batch:
        rows = [[*self.codec.start, *(window or [self.codec.pad])] for window in windows]
        self.model.require_embedded(max(map(max, rows)))
        return Batch(tuple(Example({"input_ids": ids}) for ids in rows))


@dataclass(frozen=True)
class HookedModelLoader:
    """How to build a hooked model, in a form that a job can take. Threads share one; a Ray worker builds its own."""

    label: str
    tensors: tuple[tuple[str, Value], ...]
    files: tuple[tuple[str, Path | bytes], ...]
    dtype: str
    trust_remote_code: bool
    sae_label: str
    layout: SaeLayout
    built: HookedModel | None = field(default=None, compare=False)

    @classmethod
    def of(cls, work: Workspace, model: Checkpoint, sae: SaeFiles) -> "HookedModelLoader":
        files = tuple((name, file.absolute() if isinstance(file, Path) else file) for name, file in model.files.items())
        trusted = work.classes.trust_remote_code  # A Ray worker has to be told.
        specs = [value.spec for value in model.tensors.values()]
        # In 16 bits, a small adapter's change would be rounded away.
        in_fp32 = model.unrounded or sum(spec.numel for spec in specs) <= _FP32_UP_TO
        dtype = "float32" if in_fp32 else main_dtype(specs)
        return cls(model.label, tuple(model.tensors.items()), files, dtype, trusted, sae.label, sae.layout)

    def worker_bytes(self, work: Workspace) -> int:
        """The memory in which a Ray worker holds the hooked model whole."""
        weights = sum(value.spec.as_dtype(self.dtype).nbytes for _, value in self.tensors)
        return streaming_bytes(work.runner, work.classes, self._checkpoint, tokens=0) + weights + self._sae_bytes

    @property
    def _sae_bytes(self) -> int:
        return 4 * self.layout.features * self.layout.width

    @property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self.label, dict(self.tensors), dict(self.files), ())

    def built_here(self, work: Workspace, *, job_bytes: int, kept: int) -> "HookedModelLoader":
        """The model streams if it does not fit whole beside one job and `kept`, which stays for the rest of the run."""
        built = self._build(work, job_bytes + kept)
        work.runner.budget.keep(kept + self._sae_bytes)
        return replace(self, built=built)

    def centred(self) -> "HookedModelLoader":
        """The same, with an SAE that takes off each token's mean."""
        layout = replace(self.layout, center=True)
        built = self.built and replace(self.built, sae=replace(self.built.sae, layout=layout))
        return replace(self, layout=layout, built=built)

    def on(self, device: str) -> HookedModel:
        if self.built and self.built.device == device:
            return self.built
        with _LOADING:
            return _built_by_worker(replace(self, built=None), device)

    def _build(self, work: Workspace, beside: int = 0) -> HookedModel:
        runner, checkpoint = work.runner, self._checkpoint
        (model,) = open_running(
            runner,
            work.classes,
            [checkpoint],
            tokens=WAVE_TOKENS,
            beside=beside + self._sae_bytes,
            whole=True,
            dtype=self.dtype,
        )
        tokenizer = model.encoder.tokenizer
        tap = model.tap(find_place(model.architecture.model, self.layout.site or Site(), self.label))
        codec, sae = WindowCodec(Vocabulary(checkpoint, lambda _: tokenizer)), Sae.load(runner, self.layout)
        codec.encode([""])  # The first call resets its padding and truncation, which threads cannot do at once.
        identity = fingerprint_of(runner, self.layout, sae.encoder)
        return HookedModel(model, codec, tap, sae, self.sae_label, identity, runner.device)


def trained_on(layout: SaeLayout) -> str:
    return f" Its config says that it was trained on {layout.trained_on}." if layout.trained_on else ""


@lru_cache(maxsize=1)
def _built_by_worker(loader: HookedModelLoader, device: str) -> HookedModel:
    with Workspace("sae scan", {"workers": 1, "device": device, "trust_remote_code": loader.trust_remote_code}) as work:
        work.use_torch()
        return loader._build(work)


def pass_bytes(tokens: int, width: int) -> int:
    """An estimate of what the model's blocks hold while they run a batch of this many tokens."""
    return 4 * 32 * tokens * width


@contextmanager
def counted_by(step: progress.Advance, jobs: int) -> Iterator[None]:
    """Have a round advance a bar that is there already, by one for each job."""

    class Shared(progress.Display):
        @contextmanager
        def track(self, title: str, total: int, *, in_bytes: bool) -> Iterator[progress.Advance]:
            step(jobs - total)  # Those that an interrupted run had finished.
            yield step

    shown = progress.display.set(Shared())
    try:
        yield
    finally:
        progress.display.reset(shown)
