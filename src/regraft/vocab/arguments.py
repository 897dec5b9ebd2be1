"""The arguments of `transplant` and `audit`, checked and opened without torch.

Of a donor's weights, only the files that hold the embedding and the head are read.
"""

import os
from dataclasses import dataclass
from pathlib import Path

from regraft.checkpoint import folders, sidefiles
from regraft.checkpoint.checkpoint import Checkpoint, Location, Source
from regraft.checkpoint.components import INDEX_SUFFIX
from regraft.checkpoint.locating import locate
from regraft.checkpoint.locations import split_stack
from regraft.data.token_lists import Listed, read_tokens
from regraft.engine.digests import digest_files, table_of
from regraft.errors import RegraftError
from regraft.formats.container import WeightsFile
from regraft.formats.datafiles import DONOR
from regraft.formats.receipt import Input
from regraft.inputs import Model, open_model
from regraft.models.roles import may_be_main_table, token_tables
from regraft.models.vocabulary import BACKEND_FILE
from regraft.options import PathLike
from regraft.tensors.value import Value
from regraft.workspace import Workspace

LEAST_TOKENS = 32
"""The shortest text that a transplant is measured on."""
DEFAULT_K = {"ridge": 64, "omp": 64, "nearest": 8}
"""The methods that learn from the donor's weights, and their neighbours or atoms."""
METHODS = ("auto", *DEFAULT_K, "subword", "mean")


@dataclass(frozen=True)
class TransplantOptions:
    method: str
    k: int | None
    vocab_size: int | None
    force: bool
    dtype: str | None
    shard_size: int
    max_tokens: int
    text: str | None
    """What the output is measured on: a file's label, `self`, or None for nothing."""

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise RegraftError(f"--method must be one of {', '.join(METHODS)}, not {self.method!r}.")
        for option, number in (("--k", self.k), ("--vocab-size", self.vocab_size)):
            if number is not None and number < 1:
                raise RegraftError(f"{option} must be at least 1, not {number}.")
        if self.k is not None and not self.may_learn:
            raise RegraftError(f"--k sets the neighbours or atoms of {', '.join(DEFAULT_K)}; {self.method} has none.")

    @property
    def may_learn(self) -> bool:
        return self.method == "auto" or self.method in DEFAULT_K


_SIDE_FILES = (
    *(sidefiles.CONFIG, sidefiles.GENERATION_CONFIG),
    *(*sidefiles.TOKENIZER, *sidefiles.CHAT_TEMPLATE, *sidefiles.CODE, "tokenizer/*"),
)


def open_donor(argument: PathLike, *, wants_weights: bool) -> Model:
    """Without `wants_weights` none are downloaded, and any that are there and readable serve only for their shapes."""
    label = os.fspath(argument)
    if len(split_stack(argument)) > 1:
        return open_model(argument)
    location = locate(argument, wanted=may_be_main_table if wants_weights else "none")
    files, names = _contents(location)
    for name, file in files.items():
        sidefiles.require_whole(file, f"{name} in {label}")
    weights: dict[str, WeightsFile] = {}
    try:
        weights = _weights(location, names)
    except RegraftError:
        if wants_weights:
            raise
    tensors = {name: value for content in weights.values() for name, value in content.tensors.items()}
    return Model(label, Checkpoint(label, tensors, files, (Source(location, weights, files),)), (), any_base=False)


def _contents(location: Location) -> tuple[dict[str, Path], list[str]]:
    """The side files that bear on a tokenizer, and the names among which weights may be."""
    path, folder = location.path, location.folder
    names = sidefiles.list_folder(folder) if path.is_dir() else [file.name for file in folder.iterdir()]
    files = {
        name: folder / name for name in names if sidefiles.matches(name, _SIDE_FILES) and (folder / name).is_file()
    }
    if path.is_dir():
        return files, names
    if sidefiles.matches(path.name, sidefiles.WEIGHTS):
        return files, [path.name]
    if sidefiles.matches(path.name, (sidefiles.CONFIG, *sidefiles.TOKENIZER)):
        return files, []
    if path.suffix != ".json":
        raise RegraftError(f"{location.label} is neither a model nor a tokenizer. A list of tokens needs --add-tokens.")
    return {BACKEND_FILE: path}, []


def _weights(location: Location, names: list[str]) -> dict[str, WeightsFile]:
    folder, label = location.folder, location.label
    if not any(
        sidefiles.matches(name, ("*.safetensors", "*.safetensors.index.json", "pytorch_model*")) for name in names
    ):
        return {}
    entry = folders.choose_entry(names, label)
    if entry.startswith("adapter_"):
        return {}
    places = folders.read_index(folder / entry, label) if entry.endswith(INDEX_SUFFIX) else {}
    shards = folders.shards_holding(places, may_be_main_table) or [entry]
    return {shard: folders.read_weights(folder / shard, f"{shard} in {label}") for shard in shards}


def open_new_tokens(
    work: Workspace, donor: PathLike | None, add_tokens: PathLike | None, options: TransplantOptions
) -> Model | Listed[list[str]]:
    """Open whichever of the two a transplant was given, as one of its inputs."""
    if donor is not None and add_tokens is None:
        model = open_donor(donor, wants_weights=options.may_learn)
        work.add_sources(model.sources, lambda: _describe_donor(work, work.load(model), options))
        return model
    if donor is not None or add_tokens is None:
        raise RegraftError("Give either a DONOR, whose tokenizer replaces the base's, or --add-tokens FILE.")
    if options.method in DEFAULT_K or options.k:
        raise RegraftError(
            f"{', '.join(DEFAULT_K)} and --k need a donor's weights. With --add-tokens use subword or mean."
        )
    listed = read_tokens(add_tokens)
    work.add_files("tokens", listed)
    return listed


def donor_tables(donor: Checkpoint) -> dict[str, Value]:
    """The donor's embedding, then its head if it has one. Quantized codes are of no use."""
    names = [table.name for table in token_tables(donor) if table.role != "other"]
    return {name: donor.tensors[name] for name in names if donor.tensors[name].spec.is_float}


def _describe_donor(work: Workspace, donor: Checkpoint, options: TransplantOptions) -> list[Input]:
    read = donor_tables(donor) if options.may_learn else {}
    return [
        Input(
            role=f"{DONOR} adapter" if place else DONOR,
            source=source.location.label,
            revision=source.location.revision,
            fingerprint=table_of(work.runner, read).id if read else None,
            files=digest_files(work.runner, {}, source.files),
        )
        for place, source in enumerate(donor.sources)
    ]
