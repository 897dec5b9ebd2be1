"""Where each of an adapter's tensors belongs in a model. All of it fits, or the problems say what does not."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from regraft import wording
from regraft.adapters.adapted import Orientation
from regraft.adapters.adapter import Factors, unwrapped
from regraft.adapters.binding import Usage
from regraft.adapters.peft import PeftAdapter
from regraft.formats.peft_config import has_suffix
from regraft.models.modules import Layer, Module
from regraft.models.view import ModelView
from regraft.tensors.names import is_inner, owner_of
from regraft.tensors.value import Value

_NESTING = ".base_layer"
_SPARE_COPY = re.compile(r"\.(original_module|modules_to_save)\.")
_SKIPPED = "the model's class no longer has its layer"
_FORMS = {
    Layer.LINEAR: Orientation.PLAIN,
    Layer.CONVOLUTION: Orientation.PLAIN,
    Layer.ATTENTION: Orientation.PLAIN,
    Layer.CONV1D: Orientation.TRANSPOSED,
    Layer.EMBEDDING: Orientation.TRANSPOSED,
}


@dataclass(frozen=True)
class Change:
    factors: Factors
    form: Orientation
    scale: float


@dataclass
class Placement:
    """Everything is keyed by the names of the model's parameters, except `on_disk`."""

    view: ModelView
    move: tuple[str, str] = ("", "")
    """A prefix of the adapter's names, and the one that the model has in its place."""
    changes: dict[str, Change] = field(default_factory=dict)
    on_disk: dict[str, Change] = field(default_factory=dict)
    """Changes to weights that the class does not hold as they are stored: separate experts, or layers that it skips."""
    replacements: dict[str, Value] = field(default_factory=dict)
    additions: dict[str, Value] = field(default_factory=dict)
    """A new head for a model that has no class to say where its heads are."""
    token_rows: dict[str, tuple[tuple[int, ...], Value]] = field(default_factory=dict)
    differences: dict[str, Value] = field(default_factory=dict)
    unused: dict[str, str] = field(default_factory=dict)
    """The adapter's tensors and modules that have no effect, each with the reason."""
    unmatched: list[str] = field(default_factory=list)
    """The adapter's names that the model does not have."""
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def moved(self, name: str) -> str:
        (old, new), architecture = self.move, self.view.architecture
        outside = name in architecture.shapes and not name.startswith(old or architecture.trunk)
        return new + name.removeprefix(old) if name.startswith(old) and not outside else name

    @property
    def usage(self) -> Usage:
        adapted = [*self.changes, *self.token_rows, *self.on_disk, *self.differences]
        return Usage(self.view.architecture, self.replacements, adapted, self.moved)


def place_peft(adapter: PeftAdapter, view: ModelView) -> Placement:
    placement = _Placer(adapter, view).place()
    if not placement.unmatched:
        return placement
    # A text model's adapter names `model.layers...` where a multimodal wrapper has `model.language_model.layers...`.
    moved = {move: _Placer(adapter, view, move).place() for move in _moves(adapter, view)}
    fitting = list({new: (old, new) for (old, new), attempt in moved.items() if not attempt.problems}.values())
    if len(fitting) == 1:
        old, new = fitting[0]
        moved[old, new].notes.append(f"The adapter's {old}* modules were matched to {new}* in the base.")
        return moved[old, new]
    if fitting:
        placement.problems = [f"Its modules fit several sub-models: {wording.listing(new for _, new in fitting)}"]
    return placement


def _moves(adapter: PeftAdapter, view: ModelView) -> list[tuple[str, str]]:
    inner = [path for path in adapter.factors if is_inner(path)]
    root = os.path.commonprefix([path.split(".") for path in inner])[:1]  # noqa: RUF071
    submodels = [name for name, module in view.architecture.modules.items() if module.submodel and name]
    trunks = {"", *(f"{part}." for part in root if part in ("model", "transformer", view.architecture.trunk[:-1]))}
    networks = [("", network.prefix) for network in view.architecture.networks if network.prefix]
    networks += [("", f"{prefix}text_model.") for _, prefix in networks]
    return networks + [(old, f"{new}.") for old in sorted(trunks) for new in submodels if old != f"{new}."]


class _Placer:
    def __init__(self, adapter: PeftAdapter, view: ModelView, move: tuple[str, str] = ("", "")) -> None:
        self.adapter, self.config = adapter, adapter.config
        self.view, self.architecture = view, view.architecture
        self.placement = Placement(view, move)
        self.problem = self.placement.problems.append
        self.unmatched = self.placement.unmatched
        self.renamed: list[str] = []

    def place(self) -> Placement:
        self._place_whole()
        for path, rows in self.adapter.token_rows.items():
            self._place_token_rows(path, rows)
        for path, factors in self.adapter.factors.items():
            self._place_factors(path, factors)
        if self.unmatched:
            self.problem(f"The base has no {wording.listing(self.unmatched, 3)}. Is this the adapter's base?")
        elif not self.placement.problems:
            self._check_complete()
        if self.renamed:
            self.placement.notes.append(f"The adapter uses names as stored on disk, such as {self.renamed[0]}.")
        if skipped := [name for name, reason in self.placement.unused.items() if reason == _SKIPPED]:
            self.placement.notes.append(f"Left out {wording.listing(skipped, 2)}: {_SKIPPED}.")
        return self.placement

    def _parameter(self, name: str) -> str | None:
        """The model's name for what the adapter calls `name`."""
        if (moved := self.placement.moved(name)) in self.architecture.shapes:
            return moved
        if renamed := self.architecture.renamed(moved):
            self.renamed.append(name)
        return renamed

    def _weight(self, name: str) -> Value | None:
        return self.placement.replacements.get(name) or self.view.tensors.get(name)

    def _place_whole(self) -> None:
        tables = {
            name for module in (self.architecture.embedding, self.architecture.head) for name in self._tied(module)
        }
        adapted = {unwrapped(path) for path in self.adapter.factors}
        in_place = []
        for key, value in self.adapter.whole.items():
            plain = unwrapped(key)
            if _SPARE_COPY.search(key) and self.config.saves(key):
                self.placement.unused[key] = "PEFT's spare copy"
            elif (name := self._parameter(plain)) is None:
                is_listed = self.config.saves(plain) or plain in self.adapter.sidecar.overwrites
                if self.architecture.unchecked and is_listed and not is_inner(plain):
                    self.placement.additions[plain] = value
                elif self.architecture.skips(self.placement.moved(plain)):
                    self.placement.unused[key] = _SKIPPED
                else:
                    self.unmatched.append(plain)
            elif owner_of(plain) in adapted and key == plain:
                self.problem(f"{key} belongs to an adapted module, so PEFT loads it only under base_layer.")
            elif not (
                self._is_saved(plain)
                or plain in self.adapter.sidecar.overwrites
                or owner_of(name) in tables
                or (plain.endswith("bias") and self.config.bias == "all")
                or (plain.endswith("bias") and self.config.bias == "lora_only" and key != plain)
            ):
                self.problem(f"{key} would overwrite the base, and the config does not list it in modules_to_save.")
            elif self._fits(name, value):
                self.placement.replacements[name] = value
                if not self._is_saved(plain):
                    in_place.append(name)
        # modules_to_save works on a copy. Any other replacement is written into the parameter, tied or not.
        for name in in_place:
            for other in self.view.tied_to(name):
                self.placement.replacements.setdefault(other, self.placement.replacements[name])

    def _is_saved(self, name: str) -> bool:
        return self.config.saves(name) or self.config.saved_by_suffix(name)

    def _tied(self, module: str | None) -> list[str]:
        return [owner_of(name) for name in self.architecture.tied_to(f"{module}.weight")] if module else []

    def _fits(self, name: str, value: Value) -> bool:
        """A replacement may differ in its number of rows, which are tokens or labels; the config then follows."""
        shape, old = self.architecture.shapes[name], self.view.tensors.get(name)
        if old is not None and old.spec.is_float != value.spec.is_float:
            self.problem(f"{name} is {value.spec.dtype} in the adapter and {old.spec.dtype} in the base.")
        elif len(value.spec.shape) != len(shape) or (value.spec.numel == 0) != (0 in shape):
            self.problem(f"{name} has shape {list(value.spec.shape)} in the adapter and {list(shape)} in the base.")
        else:
            return True
        return False

    def _place_token_rows(self, path: str, rows: Value) -> None:
        listed = self.config.trainable_token_indices
        if isinstance(listed, dict):
            listed = next((indices for module, indices in listed.items() if has_suffix(path, [module])), None)
        name = self._parameter(f"{path}.weight")
        if name is None or (table := self._weight(name)) is None:
            self.unmatched.append(path)
        elif listed is None or rows.spec.shape != (len(listed), *table.spec.shape[1:]):
            self.problem(f"The token rows of {path} do not match trainable_token_indices or the base's width.")
        elif beyond := [str(index) for index in listed if not 0 <= index < table.spec.shape[0]]:
            self.problem(
                f"{path} has {table.spec.shape[0]} rows, and the adapter sets {wording.listing(beyond)}. "
                "Apply it to the resized base that it was trained on."
            )
        else:
            self.placement.token_rows[name] = (tuple(listed), rows)
            for other in self.view.tied_to(name):
                self.placement.token_rows.setdefault(other, (tuple(listed), rows))

    def _place_factors(self, path: str, factors: Factors) -> None:
        plain = unwrapped(path)
        module = self.architecture.modules.get(self.placement.moved(f"{plain}.")[:-1])
        if module and (targeted := [p for p in module.parameters if self.config.targets_parameter(f"{plain}.{p}")]):
            # Several targets on one module nest, the first deepest.
            position = len(targeted) - 1 - path.count(_NESTING)
            if position < 0:
                self.problem(f"{path} has no entry in target_parameters.")
                return
            setting = f"{plain}.{targeted[position]}"
            name = self.placement.moved(setting)
            self._add(name, setting, factors, self._form_of_parameter(name, module, factors))
        elif weight := self._parameter(f"{plain}.weight") or self._parameter(f"{plain}.in_proj_weight"):
            self._place_on_layer(path, weight, factors)
        elif key := self._stored_apart(f"{plain}.weight"):
            self._add(key, plain, factors, Orientation.PLAIN, on_disk=True)
        elif self.architecture.skips(self.placement.moved(f"{plain}.weight")):
            self.placement.unused[path] = _SKIPPED
        else:
            self.unmatched.append(plain)

    def _form_of_parameter(self, name: str, module: Module, factors: Factors) -> Orientation:
        shape = self.architecture.shapes[name]
        if len(shape) != 3:
            return Orientation.PLAIN
        # A config may lack its version because it was written by hand, so the shapes decide where they can.
        is_old = self.config.transposes_every_stack and factors.a.spec.shape[1:] == shape[1:2]
        return Orientation.EXPERTS_TRANSPOSED if module.transposed or is_old else Orientation.EXPERTS

    def _place_on_layer(self, path: str, name: str, factors: Factors) -> None:
        plain = setting = unwrapped(path)
        module = self.architecture.modules[owner_of(name)]
        parent = self.architecture.modules[owner_of(owner_of(name))]
        boost = 1
        if parent.layer is Layer.ATTENTION and _NESTING in path:
            setting = owner_of(plain)
            # Before 0.22 PEFT applied this change twice, and it doubles such an adapter on loading.
            boost = 2 if self.config.version < (0, 22) else 1
        if self.architecture.unchecked:
            form = self._form_without_a_class(name, factors)
        else:
            form = _FORMS[module.layer] if module.layer else Orientation.PLAIN
        mirrored = self.config.ensure_weight_tying and len(self.architecture.tied_to(name)) > 1
        if self.config.targets(setting) is False and not mirrored:
            self.problem(f"{plain} has factors, but the config does not target it, so PEFT would ignore them.")
        elif module.grouped:
            self.problem(f"{plain} is a grouped convolution, whose LoRA cannot be merged.")
        elif not self.architecture.unchecked and factors.for_embedding != (module.layer is Layer.EMBEDDING):
            self.problem(f"{plain} is {'not an' if factors.for_embedding else 'an'} embedding, unlike its factors.")
        elif factors.bias is not None and self._weight(f"{owner_of(name)}.bias") is None:
            self.problem(f"{plain} has a LoRA bias, and the base's layer has no bias to add it to.")
        else:
            self._add(name, setting, factors, form, boost)

    def _form_without_a_class(self, name: str, factors: Factors) -> Orientation:
        shape = self.architecture.shapes[name]
        if factors.for_embedding:
            return Orientation.TRANSPOSED
        if len(shape) == 2 and shape[0] == shape[1]:
            return (
                Orientation.TRANSPOSED if (self.config.model_extra or {}).get("fan_in_fan_out") else Orientation.PLAIN
            )
        return Orientation.PLAIN if factors.b.spec.shape[:1] == shape[:1] else Orientation.TRANSPOSED

    def _stored_apart(self, name: str) -> str | None:
        """The key of an expert that is fused on loading, or of a weight that loading skips."""
        keys = (self.placement.moved(name), name.removeprefix(self.architecture.trunk))
        stored = (key for key in keys if key in self.view.checkpoint.tensors)
        return next((key for key in stored if key not in self.view.unknown or self.architecture.skips(key)), None)

    def _add(
        self, name: str, setting: str, factors: Factors, form: Orientation, boost: int = 1, *, on_disk: bool = False
    ) -> None:
        weight = self.view.checkpoint.tensors[name] if on_disk else self._weight(name)
        changes = self.placement.on_disk if on_disk else self.placement.changes
        if weight is None:
            self.unmatched.append(name)
            return
        if len(weight.spec.shape) < 2 or not weight.spec.is_float or name in changes:
            self.problem(f"{name} cannot take the factors of {setting}.")
            return
        rank = self.config.rank_of(setting)
        a, b = form.factor_shapes(weight.spec.shape, rank)
        per_output = [part for part in (factors.bias, factors.magnitude) if part is not None]
        if (factors.a.spec.shape, factors.b.spec.shape) != (a, b):
            self.problem(
                f"{setting} has A {list(factors.a.spec.shape)} and B {list(factors.b.spec.shape)}; rank {rank} on "
                f"the base's {list(weight.spec.shape)} needs {list(a)} and {list(b)}."
            )
        elif any(part.spec.numel != b[0] or form.is_stack or (on_disk and part is factors.bias) for part in per_output):
            self.problem(f"The bias or magnitude of {setting} does not fit the base's layer.")
        else:
            changes[name] = Change(factors, form, boost * self.config.scale_of(setting))

    def _check_complete(self) -> None:
        """PEFT only warns of a missing tensor, and leaves its module as it was initialised."""
        placement, config = self.placement, self.config
        old, new = placement.move
        scope = {name: old + name.removeprefix(new) for name in self.architecture.shapes if name.startswith(new)}
        lacking = [name for name, key in scope.items() if name not in placement.changes and self._is_target(name, key)]
        if lacking and self.renamed:
            # A pattern that was written for the older names may match more of today's.
            stored = self._older_names()
            lacking = [name for name in lacking if self._is_target(name, stored.get(name, name))]
        self._report_absent(lacking)
        # Older versions of PEFT knew fewer heads, so a head that the config does not list may come from the base.
        saved = config.modules_to_save or []
        listed = [name for name, key in scope.items() if any(f".{module}." in f".{key}" for module in saved)]
        self._report_absent(name for name in listed if name not in placement.replacements)
        if config.trainable_token_indices and not placement.token_rows:
            self._report_absent(["trainable_token_indices"])

    def _is_target(self, name: str, key: str) -> bool:
        """Whether the config calls for factors on this parameter, which it knows as `key`."""
        is_layer = name.endswith(".weight") and self.architecture.modules[owner_of(name)].layer is not None
        return self.config.targets_parameter(key) or (is_layer and bool(self.config.targets(owner_of(key))))

    def _older_names(self) -> dict[str, str]:
        groups = self.architecture.saved_groups({name: value.spec for name, value in self.view.tensors.items()})
        return {name: next(iter(group.stored)) for group in groups for name in group.loaded}

    def _report_absent(self, names: Iterable[str]) -> None:
        if absent := list(names):
            self.problem(f"The config calls for tensors that the adapter lacks: {wording.listing(absent, 3)}.")
