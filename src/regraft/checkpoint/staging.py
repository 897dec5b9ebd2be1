"""An output is whole or absent: it is built beside its target, synced, and renamed into place."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from filelock import FileLock, Timeout

from regraft import wording
from regraft.checkpoint.checkpoint import Source
from regraft.checkpoint.sidefiles import CARD, read_bytes
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import parse_json
from regraft.formats.receipt import RECEIPT
from regraft.tensors.hashing import file_digest


@dataclass(frozen=True)
class Target:
    """A place where an output may go."""

    label: str
    path: Path
    overwrite: bool
    resume: bool = False

    @classmethod
    def checked(
        cls,
        output: str | os.PathLike[str],
        sources: Iterable[Source],
        *,
        overwrite: bool,
        resume: bool = False,
        also: Iterable[Path] = (),
    ) -> "Target":
        """Refuse a target that would cost the user a file. `also` lists inputs that are not checkpoints."""
        target = cls(os.fspath(output), Path(output).expanduser().resolve(), overwrite, resume)
        for source in sources:
            weights = [content.file.path for content in source.weights.values()]
            target._refuse_input(source.location.label, source.location.path, *weights, *source.files.values())
        for path in also:
            target._refuse_input(str(path), path)
        target.refuse_if_taken()
        return target

    def refuse_if_taken(self) -> None:
        if not self.path.exists():
            return
        if not self.path.is_dir():
            raise RegraftError(f"{self.label} is a file; the output is a folder. Choose another name.")
        if os.path.ismount(self.path) or Path.cwd().is_relative_to(self.path):
            raise RegraftError(f"{self.label} is in use as a mount or working folder. Name a new folder inside it.")
        if not any(self.path.iterdir()):
            return
        if not (self.path / RECEIPT).is_file():
            raise RegraftError(
                f"{self.label} exists and is not a regraft output (it has no {RECEIPT}), so even --overwrite "
                "will not replace it. Choose another folder, or remove this one yourself."
            )
        if not (self.overwrite or self.resume):  # The run to resume may have been stopped just after it published.
            raise RegraftError(f"{self.label} already exists. Pass --overwrite to replace it.")
        self._listed()

    def unlisted(self) -> list[str]:
        """What the user has added to the output that is being replaced. A whole folder of theirs counts as one."""
        listed = self._listed()
        folders = {str(above) for name in listed for above in PurePosixPath(name).parents}

        def inside(folder: Path) -> Iterator[str]:
            for path in sorted(folder.iterdir()):
                name = path.relative_to(self.path).as_posix()
                is_folder = _is_plain_folder(path)
                if is_folder and name in folders:
                    yield from inside(path)
                elif is_folder or name not in listed:
                    yield name

        return list(inside(self.path)) if listed else []

    def refuse_clashes(self, contents: Mapping[str, Path | bytes | None]) -> None:
        """Refuse an output with a file where the user has put another. None stands for weights."""
        theirs, clashes = set(self.unlisted()), []
        for name, content in contents.items():
            path, above = self.path / name, [str(folder) for folder in PurePosixPath(name).parents]
            if theirs.isdisjoint([name, *above]):
                continue
            is_same = content is not None and path.is_file() and path.read_bytes() == read_bytes(content)
            blocks = [folder for folder in above if folder in theirs and not _is_plain_folder(self.path / folder)]
            if blocks or (os.path.lexists(path) and not is_same):
                clashes += blocks or [name]
        if clashes:
            raise RegraftError(
                f"The output would replace {wording.listing(dict.fromkeys(clashes))} in {self.label}, which regraft "
                "did not write. Rename that first, or choose another folder."
            )

    def _listed(self) -> set[str]:
        """The files that regraft wrote there. A model card that has been edited since is the user's."""
        if not (self.path / RECEIPT).is_file():
            return set()
        with suppress(RegraftError):
            if isinstance(files := _files_listed(self.path), dict):
                card, stated = self.path / CARD, files.get(CARD)
                is_edited = isinstance(stated, dict) and card.is_file() and file_digest(card) != stated.get("digest")
                return {*files, RECEIPT} - ({CARD} if is_edited else set())
        raise RegraftError(
            f"The {RECEIPT} in {self.label} is damaged, so regraft cannot tell its own files there from yours. "
            "Choose another folder, or remove this one yourself."
        )

    def _refuse_input(self, label: str, root: Path, *files: Path) -> None:
        # samefile also sees through bind mounts and file systems that ignore case.
        if self.path.exists() and any(_is_within(path, self.path) for path in (root, *files)):
            raise RegraftError(f"{self.label} is or holds the input {label}. Choose another output folder.")
        if root.is_dir() and _is_within(self.path, root):
            raise RegraftError(f"{self.label} is inside the input {label}. Choose an output folder outside it.")


@dataclass(frozen=True)
class Stage:
    target: Target
    root: Path

    @property
    def output(self) -> Path:
        """Becomes the target."""
        return self.root / "output"

    @property
    def scratch(self) -> Path:
        """For what measuring rounds spill."""
        return self.root / "scratch"

    @property
    def journal(self) -> Path:
        """The finished jobs."""
        return self.root / "journal"

    @property
    def unfinished(self) -> Path:
        """Holds an interrupted run's weights files, until the writing round takes them over."""
        return self.root / "unfinished"

    @property
    def previous(self) -> Path:
        """Holds the output being replaced, for the moment between two renames."""
        return self.root / "previous"

    def require_space(self, nbytes: int) -> None:
        if (free := shutil.disk_usage(self.root).free) < nbytes:
            raise RegraftError(
                f"{self.target.label} needs {wording.size(nbytes)}, and its disk has {wording.size(free)} free."
            )

    def take_over(self, name: str) -> int:
        """Put an interrupted run's file back in the output, and say how much of the disk it has already."""
        if (self.unfinished / name).is_file():
            (self.output / name).parent.mkdir(parents=True, exist_ok=True)
            (self.unfinished / name).rename(self.output / name)
        return 512 * getattr((self.output / name).stat(), "st_blocks", 0) if (self.output / name).exists() else 0

    def publish(self) -> None:
        if self.target.resume and not self.target.overwrite and (self.target.path / RECEIPT).is_file():
            if _files_listed(self.target.path) != _files_listed(self.output):
                raise RegraftError(f"{self.target.label} is the output of another run. Pass --overwrite to replace it.")
            return
        for path in self.output.rglob("*"):
            _sync(path)
        self.target.refuse_if_taken()
        self._keep_unlisted()
        _sync(self.output)
        if self.target.path.exists():
            self.target.path.rename(self.previous)
        self.output.rename(self.target.path)
        _sync(self.target.path.parent)
        if self.previous.exists():
            # A half-deleted folder must never be taken for one to put back.
            self.previous.rename(self.scratch / "replaced")

    def _keep_unlisted(self) -> None:
        """The user's files are linked and not moved, so that they are in the target whenever there is one."""
        written = (path for path in self.output.rglob("*") if path.is_file())
        self.target.refuse_clashes({path.relative_to(self.output).as_posix(): path for path in written})
        for name in self.target.unlisted():
            _link_tree(self.target.path / name, self.output / name)

    def clear(self, *, keep_progress: bool = False) -> None:
        if self.previous.exists() and not self.target.path.exists():
            self.previous.rename(self.target.path)
        folders = [self.output, self.previous]
        if keep_progress and self.journal.exists():
            weights = [file for file in self.output.rglob("*") if file.suffix in (".safetensors", ".gguf")]
            # A link is to a file of the user's, which a resumed run must not write into.
            for file in [file for file in weights if not file.is_symlink() and file.stat().st_nlink == 1]:
                kept = self.unfinished / file.relative_to(self.output)
                kept.parent.mkdir(parents=True, exist_ok=True)
                file.replace(kept)
        else:
            folders += [self.journal, self.unfinished, self.scratch]
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def staged(target: Target) -> Iterator[Stage]:
    """A stage for this target. Nothing appears at the target until `publish`.

    It is cleared on the way out, unless the run was interrupted with a journal to resume from.
    """
    stage = Stage(target, target.path.with_name(f".{target.path.name}.regraft-staging"))
    lock_file = stage.root / "lock"
    try:
        stage.root.mkdir(parents=True, exist_ok=True)
        with FileLock(lock_file, timeout=0):
            resumable = False
            try:
                stage.clear(keep_progress=target.resume)
                target.refuse_if_taken()
                stage.output.mkdir()
                stage.scratch.mkdir(exist_ok=True)
                yield stage
            except BaseException as error:
                # After any other failure the disk may be full, so the space is kept only for one who asked.
                resumable = target.resume or isinstance(error, KeyboardInterrupt)
                raise
            finally:
                stage.clear(keep_progress=resumable)
                with suppress(OSError):
                    lock_file.unlink()
    except Timeout:
        raise RegraftError(f"Another regraft run is writing {target.label}.") from None
    except OSError as error:
        cause = "the disk is full" if error.errno == errno.ENOSPC else error.strerror or str(error)
        elsewhere = error.filename and not Path(error.filename).is_relative_to(stage.root)
        raise RegraftError(
            f"{target.label} was not written: {cause}{f' ({error.filename})' if elsewhere else ''}."
        ) from error
    finally:
        with suppress(OSError):
            stage.root.rmdir()


def _files_listed(output: Path) -> object:
    return parse_json(output / RECEIPT, f"{RECEIPT} in {output}").get("files")


def _is_plain_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _link_tree(source: Path, destination: Path) -> None:
    if os.path.ismount(source):
        raise RegraftError(f"{source} is a mount, so it cannot be kept in the new output. Choose another folder.")
    destination.parent.mkdir(parents=True, exist_ok=True)
    if _is_plain_folder(source):
        destination.mkdir(exist_ok=True)
        for path in source.iterdir():
            _link_tree(path, destination / path.name)
        shutil.copystat(source, destination)
        _sync(destination)
    elif source.is_symlink() and not destination.exists():
        destination.symlink_to(source.readlink())
    elif not destination.exists():
        try:
            destination.hardlink_to(source)
        except OSError:  # Some file systems have no hard links.
            _sync(shutil.copyfile(source, destination))
            shutil.copystat(source, destination)


def _is_within(path: Path, folder: Path) -> bool:
    places = {path.resolve(), path.parent.resolve() / path.name}
    return any(above.exists() and above.samefile(folder) for place in places for above in (place, *place.parents))


def _sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
