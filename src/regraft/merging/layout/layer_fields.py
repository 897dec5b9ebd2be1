"""The ways in which a config says something of single layers, and each one's value for a new order of layers."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from regraft.checkpoint.config import is_layer_count
from regraft.formats.jsonfiles import Json

Origins = list[tuple[str, int]]
"""It has, for each layer of a stack, the model and the layer whose settings that layer takes."""
_ByModel = Mapping[str, Any]

_NOT_BY_LAYER = re.compile(r"architectures|token|_section$|_factor$|^out_|stage_names|^conv_|_sizes$|^depths$|^mtp")
_NUMBERS = re.compile(r"layers(_enum)?$|(layer|block|visual)_(ids|indices|indexes)$|idxs?$")
_NUMBERS_FROM_ONE = ("ple_layer_ids", "full_attn_layers", "kda_layers")
_SOURCE_LAYERS = re.compile(r"source_layers$")
# These count the layers of one kind at the start or at the end of a stack.
_FIRST_FEW = re.compile(
    r"first_k_dense_replace|num_(dense|hash|first_\w+)_layers|max_window_layers|dense_mlp_idx"
    r"|\w+_layer_(start_index|index_start|index_end)"
)
_LAST_FEW = re.compile(r"num_(kv_shared|last_\w+)_layers")
_LAST_NUMBER = re.compile(r"\w+_layer_end_index")
_PERIOD = re.compile(r"(?!_)\w*((layer|attention|topk)_(period|interval|freq|step)|every_n_layers|window_pattern)")


@dataclass(frozen=True)
class Reordering:
    origins: Origins
    depths: Mapping[str, int]
    """It has each model's number of layers."""
    lead: str
    drafts: int = 0
    """So many layers of a draft head are numbered after the others, and a list may have entries for them."""

    def changes(self, sections: Mapping[str, Json], fixed: frozenset[str] = frozenset()) -> Json:
        """Return the new value of each field that speaks of single layers, given each model's section of the config.

        The lists in `fixed` have a length of their own, which can equal the number of layers only by chance.
        """
        listed = {name: section | _rules_as_lists(section, self.depths[name]) for name, section in sections.items()}
        rewritten = _rules_as_lists(sections[self.lead], self.depths[self.lead])
        changes = {}
        for field, value in listed[self.lead].items():
            values = {name: section.get(field, value) for name, section in listed.items()}
            if not _NOT_BY_LAYER.search(field) and (field not in fixed or field in rewritten or _NUMBERS.search(field)):
                changes[field] = self._following(field, values, _first_number(field, listed[self.lead]))
        changes = rewritten | {field: value for field, value in changes.items() if value is not None}
        if "attention_types" in sections[self.lead] and "attention_layers" in changes:
            changes["attention_types"] = [[changes["attention_layers"], 1]]  # It has patterns and their repeats.
        return changes

    def broken_periods(self, section: Json, changes: Json) -> Iterator[str]:
        """Name the fields that gave the period of a list of layers, which has another now."""
        for field, period in section.items():
            if _PERIOD.fullmatch(field) and type(period) is int and period > 1:
                pairs = ((section.get(name), new) for name, new in changes.items() if isinstance(new, list))
                for old, new in pairs:
                    if isinstance(old, list) and len(old) == self.depths[self.lead] > period:
                        cycle = old[:period]
                        if _repeats(old, cycle) and not _repeats(new, cycle):
                            yield field
                            break

    def _following(self, field: str, values: _ByModel, first_number: int) -> Any:
        """Return None for a field that says nothing of single layers, or that cannot say it of this order."""
        if all(type(value) is int for value in values.values()):
            return self._count(field, values)
        kind = next((type(value) for value in (values[self.lead], *values.values()) if value), None)
        if kind not in (dict, list, str) or not all(isinstance(value, kind) for value in values.values() if value):
            return None
        values = {name: value or kind() for name, value in values.items()}
        if kind is dict:
            return self._mapping(field, values)
        if kind is list and _SOURCE_LAYERS.search(field):
            return self._source_layers(values)
        if _NUMBERS.search(field) and (numbers := self._numbers(values, first_number)) is not None:
            return numbers if kind is list else ",".join(map(str, numbers))
        if (kind is list or "pattern" in field) and (entries := self._entries(field, values)) is not None:
            return entries if kind is list else "".join(entries)
        return None

    @property
    def _with_drafts(self) -> Origins:
        return [*self.origins, *((self.lead, self.depths[self.lead] + extra) for extra in range(self.drafts))]

    def _count(self, field: str, values: Mapping[str, int]) -> int | None:
        last = 1 if _LAST_NUMBER.fullmatch(field) else 0
        if min(values.values()) < 0:
            return None
        if _FIRST_FEW.fullmatch(field) or last:
            among = [layer < values[name] + last for name, layer in self.origins]
        elif _LAST_FEW.fullmatch(field):
            among = [layer >= self.depths[name] - values[name] for name, layer in reversed(self.origins)]
        else:
            return None
        if among != sorted(among, reverse=True):
            return None
        if values[self.lead] > self.depths[self.lead] and all(among):
            return max(values[self.lead], len(among))
        return sum(among) - last

    def _mapping(self, field: str, values: _ByModel) -> Json | None:
        """It is keyed by layer, as `per_layer_config` is, or it is a group of settings, as `linear_attn_config` is."""
        keys = [str(key) for value in values.values() for key in value]
        if "layer" in field and all(key.isdecimal() for key in keys):
            entries = {(name, int(key)): entry for name, value in values.items() for key, entry in value.items()}
            return {str(place): entries[origin] for place, origin in enumerate(self._with_drafts) if origin in entries}
        if all(key.isdecimal() for key in keys) or any(key == "model_type" or is_layer_count(key) for key in keys):
            return None  # It describes another stack.
        changes = self.changes(values)
        return values[self.lead] | changes if changes else None

    def _numbers(self, values: _ByModel, first: int) -> list[int] | None:
        """It lists the layers that are of some kind."""
        layers = {}
        for name, value in values.items():
            if isinstance(value, str):
                value = [int(part) if part.strip().isdecimal() else part for part in value.split(",") if part]
            depth = self.depths[name]
            if not all(type(number) is int and 0 <= number - first < depth + self.drafts for number in value):
                return None
            if value != sorted(set(value)) or (value == [0, 1] and depth == 2):  # It has a flag for each layer.
                return None
            layers[name] = [number - first for number in value]
        return [place + first for place, (name, layer) in enumerate(self._with_drafts) if layer in layers[name]]

    def _entries(self, field: str, values: _ByModel) -> list[Any] | None:
        """It has an entry for each layer."""
        tail = values[self.lead][self.depths[self.lead] :]
        if "layer" not in field and len(tail) not in (0, self.drafts):
            return None
        if any(len(value) - self.depths[name] not in (0, len(tail)) for name, value in values.items()):
            return None
        return [*(values[name][layer] for name, layer in self.origins), *tail]

    def _source_layers(self, values: _ByModel) -> list[int] | None:
        """It has, for each layer, the number of the layer whose keys and values it reads: the nearest copy of that."""
        if (sources := self._entries("", values)) is None:
            return None
        latest: dict[int, int] = {}
        places = []
        for place, ((_, layer), source) in enumerate(zip(self.origins, sources, strict=False)):
            latest[layer] = place
            # Without its source a layer would need projections of its own, so the class refuses it.
            places.append(latest.get(source, place))
        return places


def periods_of(section: Json, depth: int) -> Iterator[int]:
    """Give each period with which the layers' kinds alternate: those that are stated, and those that lists show."""
    for field, value in (section | _rules_as_lists(section, depth)).items():
        if _PERIOD.fullmatch(field) and type(value) is int and 1 < value <= depth:
            yield value
        elif isinstance(value, list) and len(value) == depth and not _NOT_BY_LAYER.search(field):
            yield next((period for period in range(1, depth // 2 + 1) if _repeats(value, value[:period])), 1)


def _rules_as_lists(section: Json, depth: int) -> Json:
    """Spell out a rule by which layers alternate, where the class can take a list instead."""
    lists: Json = {}
    if isinstance(cycle := section.get("block_types"), list) and cycle:
        lists["block_types"] = (cycle * depth)[:depth]
    if "mlp_only_layers" in section and type(step := section.get("decoder_sparse_step")) is int and step > 1:
        dense = {*(section["mlp_only_layers"] or ()), *(layer for layer in range(depth) if (layer + 1) % step)}
        lists |= {"mlp_only_layers": sorted(dense), "decoder_sparse_step": 1}
    return lists


def _first_number(field: str, section: Json) -> int:
    has_zero = any(0 in numbers for name in _NUMBERS_FROM_ONE if isinstance(numbers := section.get(name), list))
    return 1 if field in _NUMBERS_FROM_ONE and not has_zero else 0


def _repeats(entries: list[Any], cycle: list[Any]) -> bool:
    return all(entry == cycle[place % len(cycle)] for place, entry in enumerate(entries))
