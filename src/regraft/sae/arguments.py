"""Opening the arguments of the `sae` commands. Only headers and configs are read."""

import math
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint, Source
from regraft.checkpoint.folders import ADAPTER_CONFIG
from regraft.checkpoint.locating import locate
from regraft.checkpoint.locations import Wanted, split_stack
from regraft.checkpoint.sidefiles import SideFiles
from regraft.data.corpus import Shard
from regraft.data.tables import BadRow, Row, as_text
from regraft.engine.digests import digest_files
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.errors import RegraftError, refuse_if
from regraft.formats import banks, datafiles
from regraft.formats.banks import Origin
from regraft.formats.receipt import Entry, Input
from regraft.models.running.sites import Site
from regraft.options import PathLike
from regraft.sae.layout import SaeLayout, read_layout
from regraft.tensors.reader import Reader
from regraft.tensors.value import Stored

_SAE_NAMES = ("sae_weights.safetensors", "sae.safetensors", "ae.pt", "sae.pt", "params.safetensors", "params.npz")
_SAE = Wanted(datafiles.SAE, (*_SAE_NAMES, "*.safetensors", "*.pt", "*.npz"), ("cfg.json", sidefiles.CONFIG))
MAX_ACTS_FILE = "max_acts.safetensors"
_MAX_ACTS = Wanted(datafiles.MAX_ACTS, (MAX_ACTS_FILE, "max_acts.pt", "*acts*.pt", "*.safetensors", "*.pt"))
_BANK = Wanted("vec bank", beside=banks.FILES)
_TOKENIZER = Wanted(
    datafiles.TOKENIZER, beside=(*sidefiles.TOKENIZER, sidefiles.CONFIG, ADAPTER_CONFIG, *sidefiles.CODE)
)


@dataclass(frozen=True)
class SaeFiles:
    source: Source
    layout: SaeLayout

    @property
    def label(self) -> str:
        return self.source.location.label

    def ready_to_encode(
        self, layer: int | None, module: str | None, center: bool | None, input_scale: float | None, origin: Origin
    ) -> "SaeFiles":
        """The SAE with its hook point settled: by the options, else as an earlier scan did, else by its config."""
        layout = self.layout
        if layer is not None and module is not None:
            raise RegraftError("--layer and --module both say where the SAE reads. Give one of them.")
        if input_scale is not None and not (math.isfinite(input_scale) and input_scale > 0):
            raise RegraftError(f"--input-scale must be above 0, not {input_scale}.")
        module = module or origin.module
        layout = replace(
            layout,
            site=Site(block=layer) if layer is not None else Site(module) if module else layout.site,
            center=next(choice for choice in (center, origin.center, layout.center) if choice is not None),
            may_center=layout.may_center and center is None and origin.center is None and not layout.ignores_mean,
            input_scale=input_scale or origin.input_scale or layout.input_scale,
        )
        problems = [layout.obstacle] if layout.obstacle else []
        if layout.site is None:
            problems.append("Its files do not say where in the model it reads. Give --layer or --module.")
        if layout.input_scale is None:
            problems.append(
                "Its config has normalize_activations expected_average_only_in, but not the factor. Give that as "
                "--input-scale, or 1 if it is folded into the weights already."
            )
        refuse_if(problems, f"{self.label} cannot encode")
        return replace(self, layout=layout)


def open_data(argument: PathLike, wanted: Wanted) -> Source:
    location = locate(argument, wanted=wanted)
    folder, is_folder = location.folder, location.path.is_dir()
    names = sidefiles.list_folder(folder) if is_folder else [path.name for path in folder.iterdir()]
    chosen = wanted.among(names, location.label, None if is_folder else location.path.name)
    weights = {}
    if wanted.entries:
        entry = chosen.pop(0)
        label = f"{location.label.rstrip('/')}/{entry}" if is_folder else location.label
        weights[entry] = datafiles.read_data(folder / entry, label)
    return Source(location, weights, {name: folder / name for name in chosen if sidefiles.matches(name, wanted.beside)})


def open_sae(argument: PathLike) -> SaeFiles:
    source = open_data(argument, _SAE)
    label, (weights,) = source.location.label, source.weights.values()
    # dictionary_learning keeps earlier states of an SAE in a folder beside its config.
    above = Path(source.location.folder.parent, sidefiles.CONFIG)
    is_state = not source.files and source.location.folder.name == "checkpoints" and above.is_file()
    files = {above.name: above} if is_state else source.files
    config = sidefiles.read_json(files, min(files, default=""), label)
    return SaeFiles(source, read_layout(weights, config, label))


def open_max_acts(argument: PathLike) -> Source:
    return open_data(argument, _MAX_ACTS)


def open_bank(argument: PathLike) -> banks.BankFiles:
    location = open_data(argument, _BANK).location
    try:
        return banks.read_bank(location.folder)
    except RegraftError as error:
        raise RegraftError(f"{location.label} is no usable vec bank", str(error).split("\n  ")) from None


def open_tokenizer(argument: PathLike) -> Checkpoint:
    """A MODEL's tokenizer, without its weights."""
    label, parts = os.fspath(argument), split_stack(argument)
    sources = tuple(open_data(part, _TOKENIZER) for part in ([argument] if len(parts) == 1 else parts))
    files: SideFiles = {}
    for source in sources:
        for name, file in source.files.items():
            sidefiles.require_whole(file, f"{name} in {source.location.label}")
        files = sidefiles.overlay(files, source.files, label)
    return Checkpoint(label, {}, files, sources)


def describe(
    runner: Runner, role: str, source: Source, read: Collection[Stored], fingerprint: str | None = None
) -> Input:
    """An input for the receipt, by the tensors that were read of it."""
    weights = {name: datafiles.only(file, [value.name for value in read]) for name, file in source.weights.items()}
    return Input(
        role=role,
        source=source.location.label,
        revision=source.location.revision,
        fingerprint=fingerprint,
        files=digest_files(runner, weights, source.files),
    )


def account_of(source: Source, read: Collection[Stored]) -> list[Entry]:
    """The entries for an input that the output is computed from, and whose tensors are not in it."""
    return [Entry(tensor=value.name, action="read" if value in read else "unused") for value in source.stored]


def require_at_least(least: int, **options: int | None) -> None:
    for name, value in options.items():
        if value is not None and value < least:
            raise RegraftError(f"--{name.replace('_', '-')} must be at least {least}, not {value}.")


def count_documents(runner: Runner, shards: list[Shard]) -> dict[Shard, int]:
    """The number of documents in each shard that has any. A bad line is found now, and not hours into the scan."""

    def each(function: Callable[[Reader, Shard], int]) -> list[int]:
        return runner.run("Reading the text", [Job(function, (shard,), len(shard.span)) for shard in shards], here=True)

    first_lines = accumulate(each(_line_ends), initial=1)
    shards = [replace(shard, first_line=line) for shard, line in zip(shards, first_lines, strict=False)]
    if not (filled := {shard: count for shard, count in zip(shards, each(_documents), strict=True) if count}):
        raise RegraftError(f"{shards[0].file.label} holds no text.")
    return filled


def _line_ends(_: Reader, shard: Shard) -> int:
    return shard.line_ends()


def _documents(_: Reader, shard: Shard) -> int:
    return len(shard.documents())


def held_out_features(bank: banks.BankFiles, label: str, files: SaeFiles) -> set[int]:
    sae, features, width = files.label, files.layout.features, files.layout.width
    if bank.split is None or not bank.split.eval:
        raise RegraftError(f"{label} holds out no features: its {banks.SPLIT} is missing, or has none under `eval`.")
    if (bank_width := bank.vectors.spec.shape[1]) != width:
        raise RegraftError(f"{label} is for another SAE: it has width {bank_width:,}, and {sae} has {width:,}.")
    if (last := max(bank.split.eval + bank.split.train)) >= features:
        raise RegraftError(f"{label} is for another SAE: it lists feature {last:,}, and {sae} has {features:,}.")
    return set(bank.split.eval)


def candidate_of(row: Row, held_out: set[int], bank: str) -> tuple[int, str]:
    feature, text = as_text(row.need("feature")).removesuffix(".0"), row.need("text")
    if not feature.isdecimal():
        raise BadRow(f"has {feature!r} as its `feature`, which is no feature's number")
    if int(feature) not in held_out:
        raise BadRow(f"is for feature {feature}, which {bank} does not hold out")
    if isinstance(text, list | dict):
        raise BadRow("needs one string as its `text`. Give each text a row of its own")
    return int(feature), "" if text is None else str(text)
