"""A fine-tune's changes as an adapter that stock tools load, and the patch that makes it exact."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch

from regraft import wording
from regraft.adapters.adapted import Orientation, Shifted
from regraft.adapters.adapter import AdapterFiles, Factors, plan_folder
from regraft.adapters.binding import bind_to
from regraft.adapters.diffusion import COMFYUI, DIFFUSERS, KOHYA, write_diffusion
from regraft.adapters.patch import Predicted, encode
from regraft.adapters.peft import PEFT, config_at_scale_one, naming_base, write_peft
from regraft.adapters.rebuild import patch_digest
from regraft.adapters.stems import require_nameable, under_stems
from regraft.checkpoint.diffusion import denoiser_of, network_config
from regraft.checkpoint.sidefiles import SideFiles
from regraft.delta.pairing import Pairing
from regraft.engine.digests import block_hashes
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.engine.writer import Plan
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json
from regraft.formats.peft_config import NO_TARGETS, TASK_HEADS, has_suffix
from regraft.formats.sidecar import EXTRA_TENSORS, PATCH, Patch, PatchedTensor, Sidecar
from regraft.lora.lowrank import LowRank
from regraft.lora.results import PatchSummary
from regraft.models.architecture import Architecture
from regraft.models.classes import task_type
from regraft.models.identity import fingerprint
from regraft.models.modules import Layer
from regraft.models.view import ModelView
from regraft.options import parse_choice
from regraft.tensors.derived import Joined, spill
from regraft.tensors.names import ancestors, owner_of
from regraft.tensors.reader import Reader
from regraft.tensors.spec import Spec
from regraft.tensors.value import Ref, Value


def can_factor(architecture: Architecture, name: str) -> bool:
    """Whether a LoRA on this parameter takes effect in stock PEFT, or in the loaders of a diffusion model."""
    module = architecture.modules[owner_of(name)]
    if architecture.networks:
        is_adapted = any(network.holds(name) and network.duty != "other" for network in architecture.networks)
        return is_adapted and module.layer not in (None, Layer.EMBEDDING)
    if not module.called or any(has_suffix(above, _task_heads(architecture)) for above in ancestors(name)):
        return False
    if module.layer in (None, Layer.LINEAR):
        return True
    return module.standard and not module.grouped and module.layer is not Layer.ATTENTION


def is_portable(architecture: Architecture, name: str) -> bool:
    """Whether this is a plain linear layer's weight, the one thing that every runtime can adapt."""
    module = architecture.modules[owner_of(name)]
    return module.is_linear and can_factor(architecture, name)


def pack(
    pairing: Pairing,
    changes: Mapping[str, LowRank],
    whole: Iterable[str],
    *,
    portable: bool = False,
    dialect: str | None = None,
) -> "Packing":
    """`changes` and `whole` go by the names of the model's parameters."""
    if portable:
        highest = max((change.rank for change in changes.values()), default=0)
        changes = {name: replace(change, least_rank=highest) for name, change in changes.items()}
    if (dialect := dialect_for(pairing.base, dialect)) != PEFT:
        return _DiffusionPacking(pairing, changes, list(whole), dialect=dialect)
    task = task_type(pairing.tuned.architecture)
    # With such a task PEFT would insist on the head.
    return _PeftPacking(pairing, changes, list(whole), None if portable and task in TASK_HEADS else task)


def dialect_for(base: ModelView, wanted: str | None) -> str:
    """The dialect that was asked for, if it can name the base's layers, or else the one that suits the base's form."""
    networks = base.architecture.networks
    denoiser = denoiser_of(networks)
    usual = PEFT if denoiser is None else DIFFUSERS if network_config(base.checkpoint, denoiser) else COMFYUI
    dialect = parse_choice(wanted, (PEFT, DIFFUSERS, KOHYA, COMFYUI), "--format") or usual
    if dialect != PEFT:
        require_nameable(base, dialect)
    elif any(network.prefix for network in networks):
        raise RegraftError(f"PEFT wraps one network, and {base.checkpoint.label} has several. Give one's folder.")
    return dialect


@dataclass(frozen=True, eq=False)
class Packing(ABC):
    pairing: Pairing
    factors: Mapping[str, LowRank]
    whole: list[str]
    task: str | None = None
    dialect: str = PEFT

    @property
    @abstractmethod
    def saved(self) -> AdapterFiles: ...

    @property
    def tensors(self) -> Mapping[str, Value]:
        """The tensors of the main weights file."""
        return self.saved.tensors

    @property
    def rank(self) -> int:
        """The most common rank."""
        return Counter([change.rank for change in self.factors.values()] or [1]).most_common(1)[0][0]

    @property
    def companions(self) -> list[str]:
        """Tensors that are stored only because their module is."""
        return []

    @property
    def overwrites(self) -> list[str]:
        """Tensors that no PEFT setting can list without taking in their neighbours. PEFT loads them over the base's."""
        return []

    @property
    def replaced(self) -> list[str]:
        """The parameters whose new values are stored, so that they need no patch."""
        return self.whole

    @property
    def extra(self) -> dict[str, Value]:
        """Those among them that the format has no place for."""
        return {}

    @property
    def notes(self) -> list[str]:
        return []

    @property
    def warnings(self) -> list[str]:
        return []

    def plan(
        self,
        runner: Runner,
        *,
        extra: Mapping[str, Value],
        files: SideFiles,
        config: Json | None,
        corrections: "Corrections | None" = None,
    ) -> Plan:
        """The adapter's folder, bound to the base. `config` is the fine-tune's, if it is to travel."""
        base, tuned, extra, patch = self.pairing.base, self.pairing.tuned, {**extra, **self.extra}, None
        if corrections:
            patch = Patch(
                tensors=corrections.entries,
                keys=list(tuned.checkpoint.tensors),
                fingerprint=fingerprint(runner, tuned),
                digest=patch_digest(runner, corrections.entries, self.tensors, extra, corrections.tensors),
            )
        sidecar = Sidecar(
            model_class=tuned.architecture.class_name,
            config=config and {key: value for key, value in config.items() if key != "_name_or_path"},
            overwrites=self.overwrites,
            base=bind_to(runner, base),
            patch=patch,
        )
        codes = corrections.tensors if corrections else None
        return plan_folder(
            self.saved, sidecar, base_config=base.checkpoint.config, files=files, extra=extra, corrections=codes
        )


class _DiffusionPacking(Packing):
    """What is not factored is stored as its difference from the base, where the dialect has those."""

    @cached_property
    def saved(self) -> AdapterFiles:
        factors, differences, _ = self._named
        if not (factors or differences):
            raise RegraftError(
                f"A {self.dialect} adapter has no place for any of the changes, which are to "
                f"{wording.listing(self.replaced, 3)}. kohya's dialect holds a denoiser's biases and norms."
            )
        return write_diffusion(self.dialect, factors, differences, {})

    @cached_property
    def replaced(self) -> list[str]:
        nameless = self._named[2]
        return [name for name in self.whole if name not in self._differences] + nameless

    @property
    def extra(self) -> dict[str, Value]:
        return {name: self.pairing.tuned.tensors[name] for name in self.replaced}

    @property
    def warnings(self) -> list[str]:
        warnings, networks = [], self.pairing.base.architecture.networks
        if self.replaced:
            warnings.append(
                f"A {self.dialect} adapter has no place for the change to {wording.listing(self.replaced, 2)}, so it "
                f"is in {EXTRA_TENSORS}. `regraft apply` restores it, and other loaders ignore it."
            )
        on_t5 = [name for name in self.factors if any(one.duty == "t5" and one.holds(name) for one in networks)]
        if on_t5 and self.dialect == DIFFUSERS:
            warnings.append("diffusers loads no LoRA into a T5 encoder. `regraft apply` merges that part too.")
        return warnings

    @cached_property
    def _differences(self) -> dict[str, Value]:
        base, tuned = self.pairing.base.tensors, self.pairing.tuned.tensors
        shared = set(self.pairing.shared) if self.dialect != DIFFUSERS else set()
        return {
            name: Shifted(tuned[name].spec.as_dtype("float32"), name, tuned[name], base[name], -1.0)
            for name in self.whole
            if name in shared and base[name].spec.is_float and tuned[name].spec.is_float
        }

    @cached_property
    def _named(self) -> tuple[dict[str, Factors], dict[str, Value], list[str]]:
        factors = {name: change.factors() for name, change in self.factors.items()}
        return under_stems(self.pairing.base, self.dialect, factors, self._differences)


class _PeftPacking(Packing):
    """Gives each tensor the key under which PEFT loads it, and writes the config that makes PEFT expect it."""

    @property
    def architecture(self) -> Architecture:
        return self.pairing.tuned.architecture

    @cached_property
    def parameters(self) -> list[str]:
        return [name for name in self.architecture.shapes if name in self.factors and not self._on_module(name)]

    @cached_property
    def modules(self) -> list[str]:
        return [owner_of(name) for name in self.architecture.shapes if name in self.factors and self._on_module(name)]

    @cached_property
    def _wrappers(self) -> set[str]:
        return {*self.modules, *map(owner_of, self.parameters)}

    @cached_property
    def saved_modules(self) -> list[str]:
        """Modules that PEFT copies and replaces whole. It wants all of such a module's tensors, changed or not."""
        architecture, base, tuned = self.architecture, self.pairing.base, self.pairing.tuned
        heads = [name for name in architecture.modules if has_suffix(name, TASK_HEADS.get(self.task or "", ()))]
        wanted = [name for name in self.whole if not self._is_listed_bias(name)]
        # Overwriting a parameter would also reach one that is tied to it in the base alone.
        wanted += [other for name in self.whole if name in base.tensors for other in base.tied_to(name)
                   if other not in tuned.tied_to(name) and not self._can_save(owner_of(name))]  # fmt: skip
        owners = [owner_of(name) for name in wanted if self._can_save(owner_of(name))]
        under_head = tuple(f"{head}." for head in heads)
        return list(dict.fromkeys([*heads, *(module for module in owners if not module.startswith(under_head))]))

    @cached_property
    def companions(self) -> list[str]:
        whole = set(self.whole)
        return [name for name in self.architecture.shapes if self._is_saved(name) and name not in whole]

    @cached_property
    def overwrites(self) -> list[str]:
        return [name for name in self.whole if not self._is_saved(name) and not self._is_listed_bias(name)]

    @cached_property
    def saved(self) -> AdapterFiles:
        base, tuned = self.pairing.base.tensors, self.pairing.tuned.tensors
        factors = dict(self._factors(name) for name in self.architecture.shapes if name in self.factors)
        whole = {name: tuned[name] for name in self.whole}
        whole |= {name: base.get(name) or tuned[name] for name in self.companions}
        return write_peft(factors, whole, {}, self._config())

    def _config(self) -> Json:
        architecture = self.architecture
        ranks = {owner_of(name) if self._on_module(name) else name: low.rank for name, low in self.factors.items()}
        biases = [name for name in self.whole if self._is_listed_bias(name) and not self._is_saved(name)]
        layers = {architecture.modules[module].layer for module in self.modules} - {Layer.EMBEDDING}
        config: Json = {
            **config_at_scale_one(ranks),
            **naming_base(self.pairing.base.checkpoint),
            "task_type": self.task,
            "target_modules": self._targets(),
            "target_parameters": self.parameters or None,
            "modules_to_save": self.saved_modules or None,
            "bias": "none" if not biases else "lora_only" if all(map(self._is_wrapped, biases)) else "all",
            "fan_in_fan_out": layers == {Layer.CONV1D} and not self.parameters,
        }
        if self.task is None and architecture.model is not None and not architecture.model.is_custom_code():
            config["auto_mapping"] = {
                "base_model_class": architecture.class_name,
                "parent_library": type(architecture.model).__module__,
            }
        return config

    def _on_module(self, name: str) -> bool:
        """Whether PEFT can wrap the layer. Otherwise it adapts the parameter, which works under any forward pass."""
        module = self.architecture.modules[owner_of(name)]
        return module.layer is not None and module.standard

    def _is_wrapped(self, name: str) -> bool:
        return owner_of(name) in self._wrappers

    def _is_saved(self, name: str) -> bool:
        return not set(self.saved_modules).isdisjoint(ancestors(name))

    def _is_listed_bias(self, name: str) -> bool:
        """Whether the `bias` setting covers it. A new layer's bias has nothing in the base to replace."""
        old, new = self.pairing.base.tensors.get(name), self.pairing.tuned.tensors[name]
        return name.endswith(".bias") and old is not None and old.spec.shape == new.spec.shape

    def _can_save(self, module: str) -> bool:
        """modules_to_save takes in all that is under a name, and every other module whose name ends with it."""
        architecture = self.architecture
        return (
            bool(module)
            and not architecture.modules[module].container
            and module not in self._wrappers
            and all(owner_of(name) == module for name in architecture.tensors_under(module))
            and sum(has_suffix(other, [module]) for other in architecture.modules) == 1
        )

    def _factors(self, name: str) -> tuple[str, Factors]:
        """A change and its path in the file. Several on one module nest, the first deepest."""
        owner, change = owner_of(name), self.factors[name]
        if self._on_module(name):
            return owner, change.factors(for_embedding=self.architecture.modules[owner].layer is Layer.EMBEDDING)
        later = self.parameters[self.parameters.index(name) + 1 :]
        return ".".join([owner, *("base_layer" for other in later if owner_of(other) == owner)]), change.factors()

    def _targets(self) -> list[str] | str:
        if not self.modules:
            return [] if self.parameters else NO_TARGETS
        everything, wanted = self.architecture.modules, set(self.modules)
        short = sorted({module.rpartition(".")[2] for module in self.modules})
        # PEFT takes some short names for those of experts, and would target every expert as well.
        for names in [self.modules] if self.architecture.expert_stacks else [short, self.modules]:
            suffixes = tuple(f".{name}" for name in names)
            if {module for module in everything if f".{module}".endswith(suffixes)} == wanted:
                return names
        return "|".join(map(re.escape, self.modules))


def _task_heads(architecture: Architecture) -> Sequence[str]:
    return TASK_HEADS.get(task_type(architecture) or "", ())


@dataclass(frozen=True)
class Corrections:
    entries: list[PatchedTensor]
    tensors: dict[str, Value]
    elements: int
    corrected: int

    def summary(self) -> PatchSummary:
        size = Plan({PATCH: self.tensors}, {}).nbytes
        return PatchSummary(size=size, elements=self.elements, corrected=self.corrected)


def make_corrections(runner: Runner, scratch: Path, packing: Packing, rounds_twice: bool) -> Corrections:
    """For each parameter, the corrections from what `apply` will predict to the fine-tune."""
    pairing, factors, whole = packing.pairing, packing.factors, set(packing.replaced)
    base, tuned = pairing.base.tensors, pairing.tuned.tensors
    names = [name for name in pairing.shared if pairing.first_name(name) == name and name not in whole]
    hashes = block_hashes(runner, [side[name] for name in names for side in (base, tuned)])
    predictions, jobs = {}, {}
    # An unchanged tensor is listed too, for its dtype: the base that `apply` gets may have been upcast.
    for name in (name for name in names if tuned[name].spec.is_float):
        spec, change = tuned[name].spec, factors.get(name)
        precisions = {block.precision for block in hashes[tuned[name]]}
        rounded = spec.as_dtype(precisions.pop()) if len(precisions) == 1 else spec
        packed, form = (change.factors(), change.form) if change else (None, Orientation.PLAIN)
        predictions[name] = Predicted(rounded, base[name], packed, form, rounds_twice)
        if [block.value for block in hashes[base[name]]] != [block.value for block in hashes[tuned[name]]]:
            jobs[name] = Job(_correct, (predictions[name], tuned[name], scratch), 2 * spec.nbytes)

    coded = runner.run_keyed("Patching", jobs)
    entries: list[PatchedTensor] = []
    tensors: dict[str, Value] = {}
    for name, predicted in predictions.items():
        codes = [code for code, _ in coded[name]] if name in coded else [None] * len(predicted.spec.blocks())
        lengths = [code.spec.numel if code else 0 for code in codes]
        tensors[name] = Joined(Spec("uint8", (sum(lengths),)), tuple(filter(None, codes)))
        fields = {"names": pairing.names_of(name), "dtype": tuned[name].spec.dtype, "precision": predicted.spec.dtype}
        entries.append(PatchedTensor.model_validate(fields | {"rounds_twice": rounds_twice, "lengths": lengths}))
    corrected = sum(count for blocks in coded.values() for _, count in blocks)
    return Corrections(entries, tensors, sum(tuned[name].spec.numel for name in coded), corrected)


def _correct(reader: Reader, predicted: Predicted, tuned: Value, scratch: Path) -> list[tuple[Ref | None, int]]:
    blocks: list[tuple[Ref | None, int]] = []
    for block in tuned.spec.blocks():
        code, count = encode(tuned.read(reader, block).to(predicted.spec.torch_dtype), predicted.read(reader, block))
        blocks.append((spill(scratch, torch.frombuffer(bytearray(code), dtype=torch.uint8)) if code else None, count))
    return blocks
