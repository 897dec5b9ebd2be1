"""All that one command works with: its runner, classes, inputs, messages and memory, and publishing its output."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

from blake3 import blake3

from regraft import account, inputs, publishing
from regraft.adapters.adapter import Adapter
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint, Source
from regraft.checkpoint.staging import Stage, Target
from regraft.data.text import Text
from regraft.engine import devices, progress
from regraft.engine.digests import digest_files, hash_jobs
from regraft.engine.job import parts_of
from regraft.engine.measuring import measured
from regraft.engine.runner import Runner
from regraft.engine.writer import Plan, Written, write
from regraft.formats.local_paths import PublicNames
from regraft.formats.receipt import RECEIPT, Entry, Input, Receipt, encode_receipt
from regraft.formats.whereabouts import Whereabouts, remember
from regraft.inputs import Model
from regraft.models.vocabulary import Vocabulary
from regraft.options import AUTO, DEFAULT_SEED, PathLike
from regraft.provenance import describe_inputs
from regraft.results import PrivateNote, Result
from regraft.tensors.value import File, Raw, Value

if TYPE_CHECKING:
    from regraft.models.classes import Classes

_T = TypeVar("_T")
_Result = TypeVar("_Result", bound=Result)
_HOW_TO_RUN = {"output", "overwrite", "resume", "workers", "memory", "ray"}


class NamedFile(Protocol):
    @property
    def label(self) -> str: ...
    @property
    def path(self) -> Path: ...


@dataclass(frozen=True)
class _Input:
    describe: Callable[[], list[Input]]
    sources: tuple[Source, ...] = ()
    is_accounted: bool = False
    """Whether each of its tensors must be in the account."""


class Workspace:
    """A command opens its inputs here, names its output, plans, and ends with `publish` or `finish`.

    Opening imports no torch, so a mistake is reported at once. `options` are the command's arguments by name, of which
    those that all commands share are taken.
    """

    def __init__(self, command: str, options: Mapping[str, Any]) -> None:
        self.command, self._options = command, dict(options)
        self.device = devices.parse_device(options.get("device", AUTO))
        self.seed: int = options.get("seed") or DEFAULT_SEED
        self.dry_run: bool = options.get("dry_run", False)
        self.any_base: bool = options.get("any_base", False)
        self.notes: list[str] = []
        self.private_notes: list[str] = []
        """Notes that quote the user's text or name their other files. The receipt leaves them out."""
        self.warnings: list[str] = []
        self._inputs: list[_Input] = []
        self._loaded: dict[int, tuple[Model, Checkpoint]] = {}
        self._tensor_counts: list[int] = []
        self._files: list[File] = []
        self._lone_files: list[Path] = []
        self._paths: dict[str, str] = {}
        self._sizes = 0, 0
        self._target: Target | None = None
        self._exits = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: Any) -> None:
        self._exits.__exit__(*failure)

    @cached_property
    def runner(self) -> Runner:
        runner = self._exits.enter_context(Runner(*map(self._options.get, ("workers", "memory", "ray"))))
        runner.budget.count_tensors(self._tensor_counts)
        return runner

    @cached_property
    def classes(self) -> Classes:
        """torch and transformers cost seconds and most of the memory, so only a step that asks imports them."""
        self.use_torch()
        from regraft.models.classes import Classes

        return Classes(self._options.get("trust_remote_code", False))

    def vocabulary(self, model: Checkpoint) -> Vocabulary:
        """A tokenizer is seldom loaded, and only then are the classes imported."""
        return Vocabulary(model, lambda files: self.classes.tokenizer(files))

    def use_torch(self) -> None:
        self.runner.use_torch(self.device)

    def use_torch_for(self, values: Iterable[Value]) -> None:
        """Import it only if reading these needs it."""
        if not all(isinstance(part, Raw) for part in parts_of(tuple(values)) if isinstance(part, Value)):
            self.use_torch()

    def hashing(self, values: Iterable[Value]) -> AbstractContextManager[None]:
        """Hash inputs for the receipt on the other cores, while the caller imports torch."""
        return self.runner.ahead(hash_jobs(() if self.dry_run else values))

    def open_model(self, role: str, argument: PathLike, *, in_fp32: bool = False) -> Model:
        return self.add_model(role, inputs.open_model(argument, any_base=self.any_base, in_fp32=in_fp32, work=self))

    def open_models(self, summary: str, **arguments: PathLike) -> list[Model]:
        """Several, by their roles. One error lists all that is wrong with them."""
        models = inputs.open_models(summary, *arguments.values(), any_base=self.any_base, work=self)
        return [self.add_model(role, model) for role, model in zip(arguments, models, strict=True)]

    def add_model(self, role: str, model: Model, *, fingerprinted: bool = True, is_accounted: bool = True) -> Model:
        """A fingerprint needs the model's class. A model that gives no weights, only files, is not accounted for."""

        def describe() -> list[Input]:
            fingerprint = None
            if fingerprinted:
                classes = self.classes
                from regraft.models.identity import identify

                fingerprint = identify(self.runner, classes, self.load(model))
            return describe_inputs(self.runner, role, replace(model.base, sources=model.sources), fingerprint)

        self._add(_Input(describe, model.sources, is_accounted))
        return model

    def open_adapter(self, role: str, argument: PathLike) -> Adapter:
        adapter = inputs.open_adapter(argument)
        self._add(
            _Input(lambda: describe_inputs(self.runner, role, adapter.checkpoint), adapter.checkpoint.sources, True)
        )
        self._take_messages(adapter.checkpoint)
        return adapter

    def add_files(self, role: str, *files: NamedFile | None) -> None:
        """Inputs that are one file each, such as text or labelled data."""

        def describe() -> list[Input]:
            return [
                Input(role=role, source=file.label, files=digest_files(self.runner, {}, {file.path.name: file.path}))
                for file in given
            ]

        given = [file for file in files if file]
        self._files += [File.at(file.path, file.label) for file in given]
        self._lone_files += [file.path for file in given]
        for file in given:
            self.add_path(file.label)
        self._add(_Input(describe))

    def add_texts(self, texts: Iterable[Text | None]) -> None:
        """A folder's file names may say as much as their text, so it is listed, as rows are, by a digest alone."""
        for text in filter(None, texts):
            if text.path and text.path.is_file():
                self.add_files("text", *text.files)
                continue
            self._files += [File.at(file.path, file.label) for file in text.files]
            self._lone_files += [text.path] if text.path else []
            self.add_path(text.label)
            self._add(_Input(partial(_describe_text, text)))

    def add_sources(self, sources: Sequence[Source], describe: Callable[[], list[Input]] = list) -> None:
        """Inputs that the operation describes itself, because it reads only a part of them."""
        self._add(_Input(describe, tuple(sources)))

    def add_path(self, path: str, typed: str | None = None) -> None:
        """A path that the output may speak of, and how the user wrote it. Those of inputs are added already."""
        self._paths.setdefault(path, typed or path)

    def remembered(self, name: Hashable, compute: Callable[[], _T]) -> _T:
        """Work that is no job, through the journal. With the inputs and the options, `name` must decide it."""
        assert self.scratch  # The journal is on the stage.
        return self.runner.remembered((self._key, name), compute)

    @cached_property
    def _key(self) -> str:
        plain = (str, int, float, os.PathLike, list, tuple, dict)
        options = {name: value for name, value in self._options.items() if isinstance(value, plain)}
        deciding = {name: options[name] for name in sorted(options.keys() - _HOW_TO_RUN) if name != "text"}
        return blake3(ascii((self.command, deciding, self._files)).encode()).hexdigest()

    def load(self, model: Model) -> Checkpoint:
        """The model itself. Its adapters are added as its tensors are read."""
        if id(model) not in self._loaded:
            checkpoint = model.checkpoint(self.runner, self.classes) if model.adapters else model.base
            if model.is_merge and not self.dry_run:
                checkpoint = replace(checkpoint, tensors=measured(self.runner, checkpoint.tensors))
            self._loaded[id(model)] = model, replace(checkpoint, label=model.label)
            self._take_messages(checkpoint)
        return self._loaded[id(model)][1]

    def require_memory(self, what: str, need: int, *, at_most: int = 0, kept: int = 0) -> None:
        """Refuse now what `--memory` would not allow later. `Runner.require_memory` explains the amounts."""
        self.runner.require_memory(what, need, at_most=at_most, kept=kept)

    def require_memory_to_write(self, what: str, plan: Plan, *, before_fit: bool = False) -> None:
        (self.runner.foresee_memory if before_fit else self.runner.require_memory)(what, plan.need)

    def set_output(self, output: PathLike) -> None:
        """Call it once every input is open: a folder that would cost the user a file is refused."""
        flags = {name: self._options.get(name, False) for name in ("overwrite", "resume")}
        self._target = Target.checked(output, self._sources(), also=self._lone_files, **flags)
        self.add_path(self._target.label)

    @property
    def target(self) -> Target:
        assert self._target, "set_output comes first"
        return self._target

    def keeps_users_card(self) -> bool:
        """Whether the output that is being replaced has a model card of the user's own."""
        return sidefiles.CARD in self.target.unlisted()

    @cached_property
    def stage(self) -> Stage:
        """From its first use on, finished jobs are journalled for `--resume`."""
        assert not self.dry_run, "a dry run stages nothing"
        self._show_warnings()
        return self._exits.enter_context(self.runner.staged(self.target, journalled="resume" in self._options))

    @cached_property
    def scratch(self) -> Path:
        """For what jobs spill."""
        if self._target and not self.dry_run:
            return self.stage.scratch
        return Path(self._exits.enter_context(tempfile.TemporaryDirectory(prefix="regraft-")))

    def write(self, plan: Plan) -> Written:
        """Put the output on the stage, for an operation that looks at it before it publishes."""
        plan = self._public(plan)
        self._show_warnings()
        return write(self.runner, self.stage, plan)

    def publish(
        self,
        output: Plan | Written,
        entries: Sequence[Entry],
        result: _Result,
        options: Mapping[str, Any],
        named: Sequence[Mapping[str, Value]] = (),
    ) -> _Result:
        """Check the account, write the output and its receipt, and put them in place. A dry run only checks.

        `options` are those that decided the output. `named` has the tensors behind the entries, where those go by other
        names than the output's and the inputs', such as a model's names in memory.
        """
        plan = output if isinstance(output, Plan) else output.plan
        sources = self._sources(only_accounted=True)
        loaded = [checkpoint.tensors for _, checkpoint in self._loaded.values()]
        unread = {entry.tensor: entry for _, checkpoint in self._loaded.values() for entry in checkpoint.unread}
        for entry in entries:
            unread.pop(entry.tensor, None)
        entries = account.completed([*entries, *unread.values()], sources, [*plan.by_name, *named, *loaded])
        self.private_notes += [*publishing.left_behind(sources), *publishing.kept_in(self.target)]
        if self.dry_run:
            self.target.refuse_clashes(self._public(plan).contents)
            return self.finish(self._resized(result))
        written = self.write(output) if isinstance(output, Plan) else output
        names = PublicNames(self._paths)
        described = [one.model_copy(update={"source": names.in_prose(one.source)}) for one in self.describe_inputs()]
        receipt = Receipt(
            command=self.command,
            options=dict(options),
            execution=self.runner.execution,
            inputs=described,
            account=entries,
            result={},
            files=written.digests,
        )
        self._remember(receipt, names)
        result = self.finish(self._resized(result))
        sidefiles.write_file(self.stage.output / RECEIPT, encode_receipt(receipt, result, names))
        self.stage.publish()
        return result

    def describe_inputs(self) -> list[Input]:
        """As the receipt lists them. A value in them that is not finite is refused."""
        return [described for one in self._inputs for described in one.describe()]

    def finish(self, result: _Result) -> _Result:
        """The result with this command's notes and warnings before its own, if no input has changed meanwhile."""
        for file in self._files:
            file.require_unchanged()
        notes = [*self.notes, *result.notes, *map(PrivateNote, self.private_notes)]
        messages = {"notes": notes, "warnings": [*self.warnings, *result.warnings]}
        return result.model_copy(update={kind: list(dict.fromkeys(lines)) for kind, lines in messages.items()})

    def _show_warnings(self) -> None:
        """The user should hear of them while there is still time to stop."""
        for warning in self.warnings:
            progress.display.get().warn(warning)

    def _sources(self, *, only_accounted: bool = False) -> list[Source]:
        return [source for one in self._inputs if one.is_accounted or not only_accounted for source in one.sources]

    def _public(self, plan: Plan) -> Plan:
        carded = plan if self.keeps_users_card() else publishing.with_card(plan, self.command, self._sources())
        public = publishing.public_plan(carded, self._sources(), PublicNames(self._paths), self.warnings)
        self._sizes = plan.nbytes, public.nbytes
        return public

    def _resized(self, result: _Result) -> _Result:
        """An operation gives its output's size before the licences are added and the paths are shortened."""
        planned, actual = self._sizes
        return result.model_copy(update={"size": actual}) if getattr(result, "size", None) == planned else result

    def _remember(self, receipt: Receipt, names: PublicNames) -> None:
        try:
            if receipt.inputs:
                remember(receipt, Whereabouts(working_folder=str(Path.cwd()), places=names.places))
        except OSError as error:
            self.private_notes.append(
                f"Where the inputs are could not be noted in {error.filename}: {error.strerror}. "
                "A command that reads this receipt will look for them beside the output and in the working folder."
            )

    def _add(self, one: _Input) -> None:
        self._inputs.append(one)
        self._tensor_counts += [len(source.stored) for source in one.sources]
        if "runner" in vars(self):
            self.runner.budget.count_tensors(self._tensor_counts)
        for source in one.sources:
            self.add_path(source.location.label)
            self._files += [File.at(path, f"{name} in {source.location.label}") for name, path in source.files.items()]

    def _take_messages(self, checkpoint: Checkpoint) -> None:
        self.notes += checkpoint.notes
        self.warnings += checkpoint.warnings


def _describe_text(text: Text) -> list[Input]:
    return [Input(role="text", source=text.label, fingerprint=text.digest, files={})]
