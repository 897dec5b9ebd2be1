"""A model under the knife: as it runs, as it will be stored, and what has become of each tensor of the input.

The first two differ for a quantized model. It runs decoded, and each cut is also made in its codes, which are copied.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import text_section_key
from regraft.checkpoint.dequantize import CONFIG_KEYS, is_gguf
from regraft.checkpoint.folders import open_checkpoint
from regraft.engine.rounding import for_saving
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json, dump_json
from regraft.formats.receipt import Entry
from regraft.inputs import Model
from regraft.models import roles
from regraft.pruning.cuts import Cut, Pick
from regraft.tensors.names import layer_of
from regraft.tensors.value import Value
from regraft.workspace import Workspace

_NUMBERED_PATTERN = re.compile(r"(layers|experts|blocks)\\*\.[(\[?:]*[0-9](?!-9\][+*])")
_UNQUANTIZED = "Prune the model's unquantized release, and then use `regraft quantize`."


@dataclass(frozen=True, eq=False)
class Surgery:
    checkpoint: Checkpoint
    codes: Checkpoint | None
    names: Mapping[str, str | None]
    """For each stored tensor of the input, its name now."""
    entries: Mapping[str, Entry]
    """For those that are no longer plain copies."""

    @classmethod
    def of(cls, work: Workspace, model: Model) -> Self:
        checkpoint, codes = work.load(model), None
        if checkpoint.unrounded:
            checkpoint = for_saving(work.runner, checkpoint)
            work.notes += checkpoint.notes
        elif model.base.sources[0].decoded and not (model.adapters or model.is_merge or is_gguf(model.base)):
            codes = open_checkpoint(model.base.sources[0].location)
            work.notes = [note for note in work.notes if note in codes.notes or note not in model.base.notes]
            work.notes.append(f"{model.label} stays quantized: its codes are copied, and only other weights repaired.")
        return cls(checkpoint, codes, {name: name for name in (codes or checkpoint).tensors}, {})

    @property
    def stored(self) -> Checkpoint:
        return self.codes or self.checkpoint

    @property
    def account(self) -> list[Entry]:
        def copied(name: str, now: str | None) -> Entry:
            return Entry(tensor=name, action="copied", reason=None if now == name else "It has a new number.")

        return [self.entries.get(name) or copied(name, now) for name, now in self.names.items()]

    def is_coded(self, name: str) -> bool:
        return self.codes is not None and self.codes.tensors.get(name) != self.checkpoint.tensors[name]

    def after(self, cut: Cut) -> "Surgery":
        in_stored = self._in_codes(cut, self.codes) if self.codes else cut
        names, entries = {name: now and cut.renamed(now) for name, now in self.names.items()}, dict(self.entries)
        for name, before in self.names.items():
            if before and not names[name]:
                entries[name] = Entry(tensor=name, action="dropped", reason=f"It is in one of the {cut.part} that go.")
            elif before in in_stored.picks:
                entries[name] = Entry(tensor=name, action="rebuilt", reason=f"It is cut to the {cut.part} that stay.")
        return Surgery(cut.applied_to(self.checkpoint), self.codes and in_stored.applied_to(self.codes), names, entries)

    def with_fitted(self, repaired: Checkpoint) -> "Surgery":
        fitted = {name: one for name, one in repaired.tensors.items() if one != self.checkpoint.tensors.get(name)}
        entries = {name: Entry(tensor=name, action="fitted") for name, now in self.names.items() if now in fitted}
        codes = self.codes and replace(self.codes, tensors={**self.codes.tensors, **fitted})
        return Surgery(repaired, codes, self.names, {**self.entries, **entries})

    def _in_codes(self, cut: Cut, codes: Checkpoint) -> Cut:
        picks = {name: pick for name, pick in cut.picks.items() if not self.is_coded(name)}
        for name in cut.picks.keys() - picks.keys():
            picks |= self._picks_of_codes(name, cut.picks[name], codes.tensors)
        own = codes.files.keys() - self.checkpoint.files.keys()  # A quantizer's further configs.
        files = {**cut.files, **{name: dump_json(_renumbered(codes.json(name), cut, codes)) for name in own}}
        config = sidefiles.read_json(files, sidefiles.CONFIG, codes.label)
        if section := text_section_key(codes.config):
            config[section] |= dict(_settings(codes.config[section], cut, codes))
        files[sidefiles.CONFIG] = dump_json(config | dict(_settings(codes.config, cut, codes)))
        return replace(cut, picks=picks, files=files)

    def _picks_of_codes(self, weight: str, pick: Pick, codes: Mapping[str, Value]) -> dict[str, Pick]:
        """The codes and scales of one weight can be cut if each has an entry for every row, or one for all."""
        stem, rows = weight.removesuffix("weight"), self.checkpoint.tensors[weight].spec.shape[0]
        parts = {
            name: value.spec.shape
            for name, value in codes.items()
            if name.startswith(stem) and (name == weight or name not in self.checkpoint.tensors)
            if value.spec.numel > 1
        }
        if pick.axis or any(shape[0] != rows for shape in parts.values()):
            raise RegraftError(f"{weight} in {self.checkpoint.label} is quantized across its rows. {_UNQUANTIZED}")
        return dict.fromkeys(parts, pick)


def _settings(section: Json, cut: Cut, codes: Checkpoint) -> Iterator[tuple[str, Any]]:
    return ((key, _renumbered(section[key], cut, codes)) for key in CONFIG_KEYS if key in section)


def _renumbered(settings: Any, cut: Cut, codes: Checkpoint) -> Any:
    """A quantizer's settings name the modules that it spared, or treated otherwise."""

    def renamed(name: str) -> str | None:
        place = layer_of(name)
        is_plain = place and re.fullmatch(r"[\w.]+", place.stack)
        if cut.numbers and not is_plain and _NUMBERED_PATTERN.search(name):
            raise RegraftError(
                f"The quantization settings of {codes.label} choose modules by their numbers, in a pattern that "
                f"cannot be renumbered: {name}. {_UNQUANTIZED}"
            )
        if not place or roles.is_in_tower(name) or roles.DRAFT.search(name):
            return name
        # They may spell the stack as it is in memory, and not as on disk.
        stack = next((one.stack for one in (layer_of(f"{key}0") for key in cut.numbers) if one), place.stack)
        new = cut.renamed(stack + name.removeprefix(place.stack))
        return new and place.stack + new.removeprefix(stack)

    if isinstance(settings, dict):
        return {new: _renumbered(value, cut, codes) for key, value in settings.items() if (new := renamed(key))}
    if isinstance(settings, list):
        items = (renamed(item) if isinstance(item, str) else _renumbered(item, cut, codes) for item in settings)
        return [new for old, new in zip(settings, items, strict=True) if new is not None or old is None]
    return settings
