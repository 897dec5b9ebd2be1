"""A folder of images or of sounds."""

import os
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from regraft import wording
from regraft.errors import RegraftError

Medium = Literal["images", "audio"]
_SUFFIXES = {
    "images": (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".opus", ".aif", ".aiff"),
}
_LIBRARIES = {"images": ("PIL",), "audio": ("soundfile", "soxr")}
LONGEST_SECONDS = 30


@dataclass(frozen=True)
class MediaFolder:
    label: str
    path: Path
    medium: Medium
    names: list[str]
    """Its files, those of its sub-folders too, by their paths inside it."""

    def image(self, name: str) -> Any:
        """In RGB, and turned as its EXIF tags say."""
        from PIL import Image, ImageOps

        try:
            with Image.open(self.path / name) as image:
                return ImageOps.exif_transpose(image).convert("RGB")
        except (OSError, ValueError, Image.DecompressionBombError):
            raise self._unreadable(name, "an image") from None

    def sound(self, name: str, rate: int) -> Any:
        """The samples of its start, in one channel and at this rate."""
        soundfile, soxr = map(import_module, _LIBRARIES["audio"])
        try:
            with soundfile.SoundFile(self.path / name) as file:
                samples = file.read(LONGEST_SECONDS * file.samplerate, dtype="float32", always_2d=True).mean(1)
        except soundfile.SoundFileError:
            raise self._unreadable(name, "sound") from None
        if not len(samples):
            raise self._unreadable(name, "sound")
        return soxr.resample(samples, file.samplerate, rate) if file.samplerate != rate else samples

    def _unreadable(self, name: str, what: str) -> RegraftError:
        return RegraftError(f"{name} in {self.label} cannot be read as {what}. Save it again, or take it out.")


def read_media(argument: str | os.PathLike[str], medium: Medium) -> MediaFolder:
    label, path = os.fspath(argument), Path(argument).expanduser()
    if not path.is_dir():
        raise RegraftError(f"{label} is not a folder. --{medium} takes a folder of files.")
    inside = (file.relative_to(path) for file in path.rglob("*") if file.suffix.lower() in _SUFFIXES[medium])
    # Hidden files include the `._name` companions that macOS leaves, which hold no picture.
    visible = [file for file in inside if (path / file).is_file() and not any(p.startswith(".") for p in file.parts)]
    if not visible:
        raise RegraftError(f"{label} holds no {medium}: no file in it ends in {', '.join(_SUFFIXES[medium])}.")
    try:
        for library in _LIBRARIES[medium]:
            import_module(library)
    except ImportError:
        raise RegraftError(f"--{medium} needs further libraries: pip install 'regraft[media]'.") from None
    return MediaFolder(label, path, medium, sorted((file.as_posix() for file in visible), key=wording.natural_order))
