"""A base and an adapter as one checkpoint. Nothing is computed until its tensors are read, and nothing is rounded."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from regraft import wording
from regraft.adapters.adapted import Adapted, Shifted, WithRows
from regraft.adapters.adapter import Adapter
from regraft.adapters.binding import Identity, check_stored, config_edits
from regraft.adapters.bitsandbytes import STORED, as_loaded, roundings_for, trained_base_as
from regraft.adapters.diffusion import DiffusionAdapter
from regraft.adapters.layouts import place_diffusion
from regraft.adapters.peft import PeftAdapter
from regraft.adapters.placement import Change, Placement, place_peft
from regraft.adapters.rebuild import patch_faults, rebuilt_parameters, under_tuned_names
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint, Unrounded
from regraft.checkpoint.config import section_for, unnamed_labels, with_dtype, with_field, with_labels
from regraft.checkpoint.special_tokens import eos_token
from regraft.engine.job import parts_of, stored_in
from regraft.engine.rounding import rounded_to
from regraft.engine.runner import Runner
from regraft.errors import RegraftError, refuse_if
from regraft.formats.jsonfiles import Json
from regraft.formats.receipt import Entry
from regraft.formats.sidecar import Patch
from regraft.models.architecture import Architecture
from regraft.models.classes import Classes
from regraft.models.tokenizer_steps import with_lost_steps
from regraft.models.view import ModelView, holding_ties, own_view, view_of
from regraft.models.vocabulary import Vocabulary
from regraft.tensors.derived import cast
from regraft.tensors.names import is_in_component, owner_of, split_component, without_wrappers
from regraft.tensors.spec import DTYPES, Spec
from regraft.tensors.value import Value

_NOT_IN_FINE_TUNE = "not in the fine-tune"


@dataclass(frozen=True)
class Applied:
    checkpoint: Checkpoint
    placement: Placement
    account: list[Entry]
    base: Checkpoint
    """The base as the adapter was trained on it, which for a QLoRA is rounded."""
    is_exact: bool
    """Whether a patch was used, so that it is the fine-tune bit for bit."""


def apply_adapter(
    runner: Runner,
    classes: Classes,
    base: Checkpoint,
    adapter: Adapter,
    *,
    strength: float = 1.0,
    base_as: str | None = None,
    any_base: bool = False,
    tallied: bool = False,
) -> Applied:
    """The model as it was trained: on the base as that was loaded then, with each changed tensor in fp32.

    `tallied` has each merged tensor report the size of its change as it is read.
    """
    summary = f"{adapter.label} cannot be applied to {base.label}"
    if base_as not in (None, STORED) and base.sources[0].decoded:
        raise RegraftError(f"{base.label} is quantized already. Leave out --base-as, or give the 16-bit base.")
    refuse_if(adapter.unmergeable(), summary)
    placement = best_placement(runner, classes, base, adapter)
    refuse_if(placement.problems, summary)
    identity = _identity(runner, classes, adapter, placement)
    warnings = _binding_faults(adapter, placement, identity, summary, any_base=any_base)
    if identity and identity.found == "once rounded":
        base = rounded_to(base)
        placement.view = view_of(runner, base, placement.view.architecture)
    # On another base than its own, or on top of other adapters, rounding would only add noise.
    if base_as is None and (identity.matches if identity else not _has_adapters(base)):
        base_as = trained_base_as(base, adapter)
    base_as = None if base_as == STORED else base_as
    is_own_base = not (warnings or base_as or (identity and identity.found == "its origin"))
    patch = adapter.sidecar.patch if strength == 1 and is_own_base else None
    if patch:
        refuse_if(patch_faults(runner, adapter, placement), summary)
    elif adapter.sidecar.patch:
        warnings.append("The patch was not used: it holds only for the adapter's own base, at scale 1.")
    applied = _Application(runner, classes, adapter, placement, strength, tallied).finish(patch, base_as, warnings)
    refuse_if(_faults(runner, classes, base, applied.checkpoint, adapter), summary)
    return applied


def _has_adapters(model: Checkpoint) -> bool:
    return any(isinstance(part, Adapted) for part in parts_of(tuple(model.tensors.values())))


def best_placement(runner: Runner, classes: Classes, base: Checkpoint, adapter: Adapter) -> Placement:
    """An adapter seldom names its class, so try the likely ones until one has all its modules."""
    if isinstance(adapter, DiffusionAdapter):
        return place_diffusion(adapter, own_view(runner, classes, base))
    assert isinstance(adapter, PeftAdapter)
    first = None
    for architecture in classes.candidates(base, adapter.model_class, adapter.task):
        placement = place_peft(adapter, view_of(runner, base, architecture))
        if not placement.unmatched:
            return placement
        first = first or placement
    assert first is not None
    return first


def require_own_base(
    runner: Runner, classes: Classes, adapter: Adapter, placement: Placement, summary: str, *, any_base: bool
) -> list[str]:
    """Refuse what breaks a binding. With `any_base`, return it as warnings."""
    identity = _identity(runner, classes, adapter, placement)
    return _binding_faults(adapter, placement, identity, summary, any_base=any_base)


def _identity(runner: Runner, classes: Classes, adapter: Adapter, placement: Placement) -> Identity | None:
    return check_stored(runner, classes, adapter, placement.view, placement.usage) if adapter.sidecar.base else None


def _binding_faults(
    adapter: Adapter, placement: Placement, identity: Identity | None, summary: str, *, any_base: bool
) -> list[str]:
    if (binding := adapter.sidecar.base) is None or identity is None:
        return []
    edits = list(config_edits(adapter))
    if identity.matches:
        placement.notes += identity.notes
    elif not any_base:
        raise RegraftError(summary, [f"{identity.problem(binding)} Use its own base, or pass --any-base.", *edits])
    refuse_if(() if any_base else edits, summary)
    faults = edits if identity.matches else [identity.problem(binding), *edits]
    return [f"{adapter.label} was applied all the same. {fault}" for fault in faults]


class _Application:
    """The output's tensors by their names on disk, and the account of them, as each step changes them."""

    def __init__(
        self,
        runner: Runner,
        classes: Classes,
        adapter: Adapter,
        placement: Placement,
        strength: float,
        tallied: bool,
    ) -> None:
        self.runner, self.classes, self.adapter, self.placement = runner, classes, adapter, placement
        self.strength, self.tallied = strength, tallied
        self.view, self.base = placement.view, placement.view.checkpoint
        self.notes = [*self.base.notes, *adapter.checkpoint.notes, *placement.notes]
        self.tensors = dict(self.base.tensors)
        self.actions = {key: Entry(tensor=key, action="copied") for key in self.tensors}
        self.rounded: dict[str, Value] = {}

    def finish(self, patch: Patch | None, base_as: str | None, warnings: list[str]) -> Applied:
        adapter, carried = self.adapter, self.adapter.sidecar.config
        if base_as:
            self._round_base(base_as)
        changed = rebuilt_parameters(adapter, patch, self.placement) if patch else self._changed_parameters()
        config = config_after(self.classes, self.view, carried, changed)
        if carried:
            self.notes.append("Restored the fine-tune's config.")
        if self.base.with_config(config).declared_class != self.base.declared_class:
            self._drop_old_head()
        config = self._store(changed, config)
        self._store_by_key()
        trained_on = self._trained_on()
        unrounded = {} if patch else self._widen(trained_on)
        laid_over = sidefiles.overlay(self.base.files, adapter.files, adapter.label)
        files, notes = with_lost_steps(self.classes.tokenizer, self.base.files, laid_over, adapter.label)

        checkpoint = Checkpoint(
            label=f"{self.base.label}+{adapter.label}",
            tensors=self.tensors,
            files=files,
            sources=self.base.sources + adapter.checkpoint.sources,
            notes=(*self.notes, *notes),
            warnings=(*self.base.warnings, *adapter.checkpoint.warnings, *warnings),
            unrounded=unrounded,
        ).with_config(config)
        if patch:
            checkpoint = self._as_the_fine_tune(patch, checkpoint)
        elif sidefiles.GENERATION_CONFIG not in adapter.files:
            checkpoint = self._stopping_at_its_end_token(checkpoint)
        if carried or checkpoint.dtype != self.base.dtype:
            checkpoint = checkpoint.with_config(with_dtype(checkpoint.config, checkpoint.dtype))
        dropped = [entry for entry in self.actions.values() if entry.action == "dropped"]
        unread = [*self.base.unread, *dropped, *self._unread(checkpoint.tensors, patch)]
        return Applied(
            checkpoint=replace(checkpoint, unread=tuple(unread)),
            placement=self.placement,
            account=list({entry.tensor: entry for entry in (*unread, *self.actions.values())}.values()),
            base=trained_on,
            is_exact=patch is not None,
        )

    def _stopping_at_its_end_token(self, model: Checkpoint) -> Checkpoint:
        """PEFT saves no generation config, so `generate` would run past the end token of the adapter's tokenizer."""
        token = eos_token(self.adapter.files, self.adapter.label)
        if token in (None, eos_token(self.base.files, self.base.label)) or not model.stop_ids:
            return model
        stops = Vocabulary(model, self.classes.tokenizer).stops
        if stops == model.stop_ids:
            return model
        note = f"Generation also stops at {token}, the end token of the adapter's tokenizer."
        return replace(model.with_stops(stops), notes=(*model.notes, note))

    def _round_base(self, base_as: str) -> None:
        binding = self.adapter.sidecar.base
        roundings = roundings_for(self.view, base_as, binding, self.placement.moved)
        for name, rounding in roundings.items():
            if name not in self.placement.replacements:
                self.rounded[name] = as_loaded(self.view, name, rounding)
        kinds = " and ".join(sorted(set(map(str, roundings.values()))))
        count = wording.count(len(self.rounded), "weight")
        self.notes.append(
            f"{self.adapter.label} is a QLoRA, so {count} of its base were first rounded to {kinds}, as bitsandbytes "
            "did for training."
        )

    def _trained_on(self) -> Checkpoint:
        rounded, base = self.view.on_disk(self.rounded, self.view.tensors), self.base
        narrow = {key: base.saved_spec(key) for key in rounded.keys() & base.tensors.keys()}
        unrounded = {key: Unrounded(spec.dtype) for key, spec in narrow.items() if spec.itemsize < 4}
        return replace(base, tensors={**base.tensors, **rounded}, unrounded={**base.unrounded, **unrounded})

    def _widen(self, base: Checkpoint) -> dict[str, Unrounded]:
        """Hold what has changed in fp32. It is to be saved in the base's dtypes, though PEFT trains copies in fp32."""
        unrounded, components = dict[str, Unrounded](), self.adapter.components
        for key, value in self.tensors.items():
            old = key if key in base.tensors else key.removeprefix(self.view.architecture.trunk)
            before = base.tensors.get(old)
            if value is self.base.tensors.get(old):
                unrounded |= {key: base.unrounded[old]} if old in base.unrounded else {}
            elif value.spec.is_float and key not in components:
                dtype = base.saved_spec(old).dtype if before and before.spec.is_float else base.dtype
                if value.spec.dtype != dtype:
                    self.tensors[key] = cast(value, _at_least_fp32(dtype), key)
                if self.tensors[key].spec.dtype != dtype:
                    is_update = before is not None and before.spec.shape == value.spec.shape
                    origins = dict.fromkeys((*base.origins_of(old), base.tensors[old]) if is_update else ())
                    unrounded[key] = Unrounded(dtype, tuple(origins))
        return unrounded

    def _store_by_key(self) -> None:
        """What goes by its name on disk, because the class has no such parameter."""
        placement, components = self.placement, self.adapter.components
        for key, change in placement.on_disk.items():
            weight = self.tensors[key]
            self._put({key: self._adapted(key, weight, change)}, "merged")
        files = {split_component(key)[0] for key in components}
        for key in [key for key in self.tensors if split_component(key)[0] in files and key not in components]:
            self._drop(key, "the adapter brings its file anew")
        self._put({**placement.additions, **self.adapter.extra, **components}, "replaced")

    def _unread(self, tensors: Mapping[str, Value], patch: Patch | None) -> Iterator[Entry]:
        """The input tensors that the output does not read, each for a known reason."""
        placement, adapter = self.placement, self.adapter
        read = set(stored_in(tuple(tensors.values())))

        def entries(values: object, action: str, reason: str) -> Iterator[Entry]:
            unread = (part for part in stored_in(values) if part not in read)
            return (Entry(tensor=without_wrappers(part.name), action=action, reason=reason) for part in unread)

        for name, reason in placement.unused.items():
            yield from entries(adapter.whole.get(name) or adapter.factors[name], "dropped", reason)
        if patch:
            yield from entries((*adapter.differences.values(),), "unused", "The patch has the same change, exactly.")
        else:
            yield from entries((*adapter.corrections.values(),), "unused", "The patch was not used.")
        tied = [name for name in self.view.architecture.shapes if len(self.view.architecture.tied_to(name)) > 1]
        kinds = (placement.replacements, placement.changes, placement.token_rows)
        copies = (kind.get(name) for name in tied for kind in kinds)
        yield from entries(tuple(copies), "unused", "The weight that it is tied to has the same values.")
        replaced = [self.view.tensors.get(name) for name in (*placement.replacements, *tied)]
        for entry in entries(tuple(replaced), "unused", "The adapter replaces it, or it is tied to a stored weight."):
            if entry.tensor not in tensors and not is_in_component(entry.tensor):
                yield entry

    def _as_the_fine_tune(self, patch: Patch, checkpoint: Checkpoint) -> Checkpoint:
        architecture = self.classes.own(checkpoint)
        tensors = under_tuned_names(patch, view_of(self.runner, checkpoint, architecture))

        def parameter(key: str) -> str:
            return architecture.renamed(key) or key

        actions = {parameter(entry.tensor): entry.action for entry in self.actions.values()}
        kept = set(map(parameter, tensors))
        dropped = {
            key: entry if entry.action == "dropped" else Entry(tensor=key, action="dropped", reason=_NOT_IN_FINE_TUNE)
            for key, entry in self.actions.items()
            if parameter(entry.tensor) not in kept
        }
        self.actions = {key: Entry(tensor=key, action=actions.get(parameter(key), "copied")) for key in tensors}
        self.actions |= dropped
        return replace(checkpoint, tensors=tensors)

    def _changed_parameters(self) -> dict[str, Value]:
        """In PEFT's order: replacements first, then token rows, then the low-rank changes on top."""
        placement = self.placement
        values = {**self.view.tensors, **self.rounded, **placement.replacements}
        changed = {**placement.replacements, **self.rounded}

        def shifted(name: str, difference: Value, scale: float) -> Shifted:
            return Shifted(_wide_spec(values[name]), name, values[name], difference, scale, self.tallied)

        for name, difference in placement.differences.items():
            changed[name] = values[name] = shifted(name, difference, self.strength)
        for name, (indices, rows) in placement.token_rows.items():
            changed[name] = values[name] = WithRows(_wide_spec(values[name]), name, values[name], indices, rows)
        for name, change in placement.changes.items():
            changed[name] = self._adapted(name, values[name], change)
            if change.factors.bias is not None:
                bias = f"{owner_of(name)}.bias"
                changed[bias] = shifted(bias, change.factors.bias, change.scale * self.strength)
        return changed

    def _adapted(self, name: str, weight: Value, change: Change) -> Adapted:
        spec = _wide_spec(weight)
        return Adapted(spec, name, weight, change.factors, change.form, change.scale, self.strength, self.tallied)

    def _drop_old_head(self) -> None:
        old = own_view(self.runner, self.classes, self.base)
        name, trunk = self.view.architecture.class_name, old.architecture.trunk
        self.notes.append(f"The output is a {name}.")
        for group in old.groups:
            if not (trunk and next(iter(group.loaded)).startswith(trunk)):
                for key in group.stored.keys() & self.view.unknown.keys():
                    self._drop(key, f"{name} has no use for it")

    def _store(self, changed: Mapping[str, Value], config: Json) -> Json:
        """Put the changed parameters in the base's layout, and untie the config if tied ones have parted."""
        view = self.view
        parameters = {**view.tensors, **changed}
        architecture = self.classes.like(self.base.with_config(config), view.architecture)
        expected = {
            alias: source
            for alias, source in architecture.ties.items()
            if source in parameters and (alias in view.ties or alias not in view.tensors or self.adapter.sidecar.config)
        }
        holding = holding_ties(self.runner, parameters, expected.items())
        parted = [alias for alias in expected if alias not in holding]
        if parted:
            config = self.classes.untied(config, self.base.files)
            self.notes.append(f"{wording.listing(parted)} is no longer tied to {expected[parted[0]]}; both are stored.")

        for group in view.groups:
            if not changed.keys().isdisjoint(group.loaded):
                stored = group.store(parameters)
                for key in group.stored.keys() - stored.keys():
                    del self.tensors[key], self.actions[key]
                self._put(stored, self._action(group.loaded))
        unstored = {
            name: value.spec
            for name, value in parameters.items()
            if name not in view.group_of and (parted or not _covered(name, architecture, view))
        }
        for group in view.architecture.saved_groups(unstored):
            self._put(group.store(parameters), self._action(group.loaded))
        if unstored:
            self._add_prefix(view)
        return config

    def _add_prefix(self, view: ModelView) -> None:
        """A trunk stored without its prefix (GPT-2 as published) gets it, since some loaders would skip a new head."""
        trunk = view.architecture.trunk
        bare = {key for key in self.tensors if trunk and view.architecture.renamed(key) == trunk + key}
        self.tensors = {trunk + key if key in bare else key: value for key, value in self.tensors.items()}
        for key in bare:
            self.actions[key] = self.actions[key].model_copy(update={"tensor": trunk + key})

    def _action(self, names: Mapping[str, object]) -> str:
        placement = self.placement
        if any(name in placement.changes or name in placement.differences for name in names):
            return "merged"
        if any(name in placement.replacements or name in placement.token_rows for name in names):
            return "replaced"
        if any(f"{owner_of(name)}.weight" in placement.changes for name in names):
            return "merged"
        return "rounded" if any(name in self.rounded for name in names) else "copied"

    def _drop(self, key: str, reason: str) -> None:
        del self.tensors[key]
        self.actions[key] = Entry(tensor=key, action="dropped", reason=reason)

    def _put(self, tensors: Mapping[str, Value], action: str) -> None:
        self.tensors |= tensors
        self.actions |= {key: Entry(tensor=key, action=action) for key in tensors}


def _at_least_fp32(dtype: str) -> str:
    return dtype if DTYPES[dtype].bits >= 32 else "float32"


def _wide_spec(weight: Value) -> Spec:
    return weight.spec.as_dtype(_at_least_fp32(weight.spec.dtype)) if weight.spec.is_float else weight.spec


def _covered(name: str, architecture: Architecture, view: ModelView) -> bool:
    """Whether loading gets this parameter from a tie to one that is stored."""
    return name in architecture.ties or any(other in view.group_of for other in architecture.tied_to(name))


def _faults(runner: Runner, classes: Classes, base: Checkpoint, output: Checkpoint, adapter: Adapter) -> Iterator[str]:
    """Ways in which the output would load worse than the base did."""
    architecture = classes.own(output)
    if architecture.unchecked:
        if not classes.own(base).unchecked:
            raise RegraftError(f"The config that {adapter.label} carries does not load: {architecture.unchecked}.")
        return
    before, after = own_view(runner, classes, base), view_of(runner, output, architecture)
    if missing := [name for name in after.missing if name not in before.missing]:
        yield f"Neither holds {wording.listing(missing)}, so {architecture.class_name} would get random values."
    for name in after.misshapen:
        if name not in before.misshapen:
            shape, needed = list(after.tensors[name].spec.shape), list(architecture.shapes[name])
            yield f"{name} would have shape {shape}, where the model needs {needed}."


def config_after(classes: Classes, view: ModelView, carried: Json | None, changed: Mapping[str, Value]) -> Json:
    """`carried` is the fine-tune's own config. Without it, the tensors that the adapter brings say what changes."""
    config, architecture = view.checkpoint.config, view.architecture
    if carried is not None:
        if section := section_for(config, carried.get("model_type")):
            return config | {section: {key: value for key, value in carried.items() if key != "architectures"}}
        # A sub-model that the fine-tune was saved without is kept, and so is its section.
        return carried | {key: part for key, part in config.items() if _is_section(part) and not carried.get(key)}
    if architecture.class_name is None:
        return config
    declared = classes.own(view.checkpoint)
    if declared.class_name != architecture.class_name and any(name not in view.tensors for name in changed):
        config = config | {"architectures": [architecture.class_name]}
    for name, value in changed.items():
        if value.spec.shape[:1] != architecture.shapes[name][:1]:
            config = _with_rows(config, architecture, name, value.spec.shape[0])
    return config


def _is_section(part: object) -> bool:
    return isinstance(part, dict) and "model_type" in part


def _with_rows(config: Json, architecture: Architecture, name: str, rows: int) -> Json:
    """The config for a replacement that has another number of tokens or labels."""
    if owner_of(name) in (architecture.embedding, architecture.head):
        return with_field(config, "vocab_size", rows)
    if architecture.trunk and not name.startswith(architecture.trunk) and rows != config.get("vocab_size"):
        return with_labels(config, unnamed_labels(rows))
    return config
