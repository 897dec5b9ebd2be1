"""A model's experts: how many may stay, and all that has an entry for each. Its class says which tensors those are."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from torch import Tensor

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import text_section, with_field
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json
from regraft.models import roles
from regraft.models.view import ModelView, own_view
from regraft.pruning.cuts import Cut, Pick, renumbering
from regraft.pruning.request import Amount
from regraft.tensors.names import layer_of
from regraft.workspace import Workspace

_COUNT = re.compile(r"(moe_)?(num|n)_(local_|routed_)?experts")
_ROUTED = re.compile(r"(num_)?experts_per_tok(en)?|top_k_experts|moe_(top_?)?k|num_selected_experts")
_GROUPS, _ROUTED_GROUPS = re.compile(r"n_group|num_expert_groups?"), re.compile(r"topk_group")

Choice = Mapping[str, Sequence[int]]
"""The experts that each layer keeps, in order, by the layer's name in memory."""


class _Axis(NamedTuple):
    axis: int
    width: int
    """The entries that each expert has along it."""


@dataclass(frozen=True, eq=False)
class Experts:
    view: ModelView
    field: str
    count: int
    routed: int
    """So many serve each token."""
    groups: int
    """Runs of neighbours, of which a token uses only some."""
    fewest_in_group: int
    axes: Mapping[str, _Axis]
    """For each parameter that has an entry for every expert, by its name in memory."""
    layers: Mapping[str, str]
    """The name on disk of each layer that has experts, by its name in memory."""

    @classmethod
    def of(cls, work: Workspace, checkpoint: Checkpoint) -> Self:
        view, settings = own_view(work.runner, work.classes, checkpoint), work.classes.normalised(checkpoint)
        numbers = dict(_numbers_in(text_section(settings)))

        def setting(pattern: re.Pattern[str]) -> int:
            return next((value for field, value in numbers.items() if pattern.fullmatch(field)), 1)

        field, count, groups = next(filter(_COUNT.fullmatch, numbers), ""), setting(_COUNT), setting(_GROUPS)
        more = checkpoint.with_config(_with_count(checkpoint.config, field, count, count + groups))
        shapes, grown = view.architecture.shapes, work.classes.like(more, view.architecture).shapes
        axes = {
            name: _Axis(axis, (new - old) // groups)
            for name, shape in shapes.items()
            for axis, (old, new) in enumerate(zip(shape, grown.get(name, shape), strict=False))
            if new != old and name in view.group_of
        }
        if not axes:
            if any(roles.moe_block_of(name, shape) for name, shape in shapes.items()):
                raise RegraftError(f"No one field in the config of {checkpoint.label} counts its experts.")
            raise RegraftError(f"{checkpoint.label} is dense: it has no experts. Use --layers or --vocabulary.")
        for name in roles.router_tensors(shapes):
            if name in view.tensors and not view.tensors[name].spec.is_float:
                raise RegraftError(f"{name} in {checkpoint.label} assigns tokens to fixed experts, so all must stay.")
        having = set(map(layer_around, axes))
        layers = {layer: place.module for layer, place in view.layers_on_disk.items() if layer in having}
        layers = wording.in_natural_order(layers)
        # A router that has groups, even one, scores each by its best two experts.
        fewest = max(-(-setting(_ROUTED) // setting(_ROUTED_GROUPS)), 1 + any(map(_GROUPS.fullmatch, numbers)))
        return cls(view, field, count, setting(_ROUTED), groups, fewest, axes, layers)

    def kept(self, amount: Amount) -> int:
        in_groups = f" in {self.groups} groups that must stay equal" if self.groups > 1 else ""
        reason = f"{self.view.checkpoint.label} has {self.count} experts{in_groups}, and a token uses {self.routed}"
        fewest = min(self.fewest_in_group * self.groups, self.count)
        return amount.among(range(fewest, self.count + 1, self.groups), reason)

    def best(self, scores: Tensor, count: int) -> list[int]:
        """Equally many from each group. Of two with equal scores, the earlier stays."""
        ranks = scores.view(self.groups, -1).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        return [expert for expert, rank in enumerate(ranks.flatten().tolist()) if rank < count // self.groups]

    def cut(self, choice: Choice) -> Cut:
        """A draft layer has the same count. No class runs it, so it keeps the numbers that the last layer keeps."""
        checkpoint, last = self.view.checkpoint, choice[list(self.layers)[-1]]
        on_disk, drafts = {self.layers[layer]: kept for layer, kept in choice.items()}, self.drafts
        axes, picks, numbers = dict(self._axes_on_disk()), {}, {}
        for name, value in checkpoint.root_tensors.items():
            if not (kept := on_disk.get(layer_around(name), last if name in drafts else ())):
                continue
            if expert := roles.expert_of(name):
                numbers[expert.experts] = renumbering(kept)
                continue
            along = next((along for ending, along in axes.items() if f".{name}".endswith(f".{ending}")), None)
            if along := along or (_Axis(0, 1) if roles.is_expert_stack(name, value.spec.shape) else None):
                # A router may have further rows, for experts that compute nothing.
                tail = range(self.count * along.width, value.spec.shape[along.axis])
                picks[name] = Pick.of_parts(along.axis, kept, along.width, tail)
        # Llama 4's stacks are separate experts in its quantized files.
        numbers |= {name.rpartition(".")[0]: renumbering(on_disk.get(layer_around(name), last)) for name in picks}
        config = _with_count(checkpoint.config, self.field, self.count, len(last))
        return Cut("experts", checkpoint.with_config(config).files, picks, numbers)

    @property
    def drafts(self) -> set[str]:
        return roles.draft_tensors(self.view.checkpoint) & self.view.unknown.keys()

    def _axes_on_disk(self) -> Iterator[tuple[str, _Axis]]:
        """By the tensors' names within a layer, which a draft layer's have too."""
        for name, (axis, width) in self.axes.items():
            size = self.view.architecture.shapes[name][axis]
            for key, spec in self.view.group_of[name].stored.items():
                if not roles.expert_of(key):
                    stored_axis = axis if spec.shape[axis] == size else spec.shape.index(size)
                    yield key.removeprefix(f"{layer_around(key)}."), _Axis(stored_axis, width)


def layer_around(name: str) -> str:
    return place.module if (place := layer_of(name)) else ""


def _numbers_in(section: Json) -> Iterator[tuple[str, int]]:
    for field, value in section.items():
        if isinstance(value, dict) and not _is_tower(field):
            yield from _numbers_in(value)
        elif type(value) is int and value > 0:
            yield str(field), value


def _with_count(config: Json, field: str, old: int, new: int) -> Json:
    """A file may spell the count otherwise than its class does, or leave it to its default."""

    def changed(key: str, value: Any) -> Any:
        if isinstance(value, dict) and not _is_tower(key):
            return {inner: changed(inner, one) for inner, one in value.items()}
        return new if _COUNT.fullmatch(key) and value == old else value

    stated: Json = changed("", config)
    return with_field(config, field, new) if field and stated == config and new != old else stated


def _is_tower(section: str) -> bool:
    return roles.is_in_tower(f"{section}.")
