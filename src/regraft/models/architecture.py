"""A model's skeleton: its parameters, modules and ties, from its class or else from its names on disk."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import TIE_FLAG
from regraft.checkpoint.diffusion import Network, networks_of
from regraft.models import roles
from regraft.models.configs import NoClass
from regraft.models.conversions import Group, Renamed, Rules
from regraft.models.modules import Layer, Module, describe_modules
from regraft.tensors.names import is_in_component, names_tied_to, owner_of
from regraft.tensors.spec import Spec


@dataclass(frozen=True, eq=False)
class Architecture:
    shapes: Mapping[str, tuple[int, ...]]
    """Every parameter and stored buffer, by the name that it has in memory."""
    modules: Mapping[str, Module]
    ties: Mapping[str, str]
    """Each tied alias's source."""
    embedding: str | None
    head: str | None
    model: Any = field(default=None, repr=False)
    """The model on the meta device, where transformers has a class for it."""
    unchecked: str | None = None
    """Otherwise, why it has none."""
    networks: tuple[Network, ...] = ()
    """Those of a diffusion model, which goes by its names on disk, in every component."""

    @classmethod
    def of_model(cls, model: Any) -> "Architecture":
        parameters = model.state_dict(keep_vars=True)
        ties = dict(model.get_expanded_tied_weights_keys(all_submodels=True))
        first: dict[int, str] = {}
        for name in sorted(parameters, key=ties.__contains__):
            if (source := first.setdefault(id(parameters[name]), name)) != name:
                ties[name] = source
        return cls(
            shapes={name: tuple(tensor.shape) for name, tensor in parameters.items()},
            modules=describe_modules(model),
            ties={alias: source for alias, source in ties.items() if alias in parameters and source in parameters},
            embedding=_name_of(model, "get_input_embeddings"),
            head=_name_of(model, "get_output_embeddings"),
            model=model,
        )

    @classmethod
    def from_names(cls, checkpoint: Checkpoint, reason: NoClass) -> "Architecture":
        networks = networks_of(checkpoint)
        tensors = checkpoint.tensors if networks else checkpoint.root_tensors
        shapes = {name: value.spec.shape for name, value in tensors.items()}
        guess = _diffusion_layer if networks else _guess_layer
        table = roles.embedding_of(checkpoint) if "vocab_size" in checkpoint.config else None
        embedding = table.removesuffix(".weight") if table and table.endswith(".weight") and table in shapes else None
        ties = {}
        if embedding and checkpoint.config.get(TIE_FLAG):
            ties[f"{roles.USUAL_HEAD}.weight"] = f"{embedding}.weight"
            shapes.setdefault(f"{roles.USUAL_HEAD}.weight", shapes[f"{embedding}.weight"])
        owned: dict[str, list[str]] = {}
        for name in shapes:
            *path, parameter = name.split(".")
            for depth in range(len(path) + 1):
                owned.setdefault(".".join(path[:depth]), [])
            owned[".".join(path)].append(parameter)
        conv1d = roles.conv1d_modules(checkpoint)
        modules = {
            name: Module(
                Layer.CONV1D if name in conv1d else guess(name, shapes),
                tuple(parameters),
                called=bool(name),
                transposed=name in conv1d,
            )
            for name, parameters in owned.items()
        }
        return cls(
            shapes,
            modules,
            ties,
            embedding,
            roles.USUAL_HEAD if roles.USUAL_HEAD in modules else None,
            unchecked=str(reason),
            networks=networks,
        )

    @property
    def class_name(self) -> str | None:
        return None if self.model is None else type(self.model).__name__

    @property
    def trunk(self) -> str:
        """The prefix of everything but the task's head."""
        prefix = getattr(self.model, "base_model_prefix", "")
        return f"{prefix}." if prefix and prefix in self.modules else ""

    @cached_property
    def expert_stacks(self) -> frozenset[str]:
        """The parameters that hold a matrix for each expert, under whichever names the class gives them."""
        return frozenset(
            name
            for name, shape in self.shapes.items()
            if len(shape) == 3 and min(shape) > 1 and self.modules[owner_of(name)].holds_experts
        )

    def input_width(self, name: str) -> int:
        """The number of inputs of a matrix, or of each matrix of a stack."""
        return self.shapes[name][-2 if self.is_transposed(name) else -1]

    def is_transposed(self, name: str) -> bool:
        """Whether a linear layer's weight, or each matrix of a stack, is stored as [in, out]."""
        module = self.modules.get(owner_of(name))
        return module is not None and module.transposed

    @cached_property
    def _rules(self) -> Rules | None:
        return None if self.model is None else Rules(self.model)

    def groups(self, specs: Mapping[str, Spec], label: str) -> list[Group]:
        if self._rules:
            return self._rules.groups({key: spec for key, spec in specs.items() if not is_in_component(key)}, label)
        return [Renamed({name: spec}, {name: spec}) for name, spec in specs.items() if name in self.shapes]

    def saved_groups(self, parameters: Mapping[str, Spec]) -> list[Group]:
        """The groups in which `save_pretrained` would write these parameters."""
        saved = self._rules.saved_specs(parameters) if self._rules else parameters
        groups = [group for group in self.groups(saved, "the model") if parameters.keys() >= group.loaded.keys()]
        covered = {name for group in groups for name in group.loaded}
        return groups + [
            Renamed({name: spec}, {name: spec}) for name, spec in parameters.items() if name not in covered
        ]

    def renamed(self, key: str) -> str | None:
        """The parameter that a key on disk is, if it is one whole and unconverted."""
        name, pattern = self._rules.rename(key) if self._rules else (key, None)
        return name if pattern is None and name in self.shapes else None

    def tied_to(self, name: str) -> list[str]:
        return names_tied_to(name, self.ties)

    def is_stale(self, key: str) -> bool:
        """Whether this key on disk is a leftover in a module of the class, which loading skips.

        A class also skips whole sub-models, such as a draft head. Those are weights all the same.
        """
        if is_in_component(key):
            return False
        if roles.STALE_BUFFERS.search(key):
            return True
        in_module = any(prefix + owner_of(key) in self.modules for prefix in ("", self.trunk))
        return in_module and self.skips(key)

    def skips(self, key: str) -> bool:
        """Whether the class expects this key in a checkpoint, and does not load it."""
        patterns = getattr(self.model, "_keys_to_ignore_on_load_unexpected", None) or ()
        return any(re.search(pattern, key) for pattern in patterns)

    def may_lack(self, name: str) -> bool:
        patterns = getattr(self.model, "_keys_to_ignore_on_load_missing", None) or ()
        return any(re.search(pattern, name) for pattern in patterns)

    def tensors_under(self, module: str) -> list[str]:
        return [name for name in self.shapes if name.startswith(f"{module}.")]


def _name_of(model: Any, getter: str) -> str | None:
    try:
        wanted = getattr(model, getter)()
    except (NotImplementedError, AttributeError):
        return None
    return next((name for name, module in model.named_modules() if module is wanted), None)


def _diffusion_layer(module: str, shapes: Mapping[str, tuple[int, ...]]) -> Layer | None:
    """A denoiser's "embedders" are linear layers, and its convolutions are plain ones."""
    if f"{module}.in_proj_weight" in shapes:
        return Layer.ATTENTION
    dimensions = len(shapes.get(f"{module}.weight", ()))
    if dimensions != 2:
        return Layer.CONVOLUTION if dimensions > 2 else None
    is_table = roles.is_named_as_embedding(module.rpartition(":")[2]) or module.endswith("relative_attention_bias")
    return Layer.EMBEDDING if is_table and f"{module}.bias" not in shapes else Layer.LINEAR


def _guess_layer(module: str, shapes: Mapping[str, tuple[int, ...]]) -> Layer | None:
    if len(shapes.get(f"{module}.weight", ())) != 2:
        return None  # A convolution cannot be told from a transposed or grouped one.
    return Layer.EMBEDDING if roles.is_named_as_embedding(module) else Layer.LINEAR
