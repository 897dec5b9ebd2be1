"""A base and an adapter as one checkpoint. Nothing is computed until its tensors are read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from regraft import wording
from regraft.adapters.adapted import Adapted, WithRows, shifted
from regraft.adapters.adapter import Adapter
from regraft.adapters.binding import check_stored
from regraft.adapters.placement import Change, Placement, place
from regraft.adapters.rebuild import patch_faults, rebuilt_parameters, under_tuned_names
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import section_for, unnamed_labels, with_dtype, with_field, with_labels
from regraft.engine.runner import Runner
from regraft.errors import RegraftError, refuse_if
from regraft.formats.jsonfiles import Json
from regraft.formats.receipt import Entry
from regraft.formats.sidecar import Patch
from regraft.models.architecture import Architecture
from regraft.models.classes import Classes
from regraft.models.view import ModelView, holding_ties, view_of
from regraft.tensors.derived import Computed, cast
from regraft.tensors.names import owner_of
from regraft.tensors.spec import DTypeRule, Spec, main_dtype
from regraft.tensors.value import Value


@dataclass(frozen=True)
class Applied:
    checkpoint: Checkpoint
    placement: Placement
    account: list[Entry]
    spared: list[str]
    """The tensors that keep a wider dtype than the one asked for."""
    rebuilt: Checkpoint | None
    """Where a patch was used: the fine-tune, before any change of dtype."""


def apply_adapter(
    runner: Runner,
    classes: Classes,
    base: Checkpoint,
    adapter: Adapter,
    *,
    strength: float = 1.0,
    dtype: str | None = None,
    any_base: bool = False,
    tallied: bool = False,
) -> Applied:
    """`tallied` has each merged tensor report, as it is read, how much of its change rounding loses."""
    summary = f"{adapter.label} cannot be applied to {base.label}"
    refuse_if(adapter.config.unmergeable(), summary)
    placement = best_placement(runner, classes, base, adapter)
    refuse_if(placement.problems, summary)
    patch, warnings = adapter.sidecar.patch, []
    if binding := adapter.sidecar.base:
        identity = check_stored(runner, binding, placement.view, placement.usage)
        if identity.matches:
            placement.notes += identity.notes
        elif any_base:
            patch = None
            warnings.append(f"{adapter.label} was applied all the same. {identity.problem(binding)}")
        else:
            raise RegraftError(summary, [f"{identity.problem(binding)} Use its own base, or pass --any-base."])
    patch = patch if strength == 1 else None
    if patch:
        refuse_if(patch_faults(runner, adapter, placement), summary)
    elif adapter.sidecar.patch:
        warnings.append("The patch was not used: it holds only for the adapter's own base, at scale 1.")
    rule = DTypeRule(main_dtype(value.spec for value in base.tensors.values()), dtype)
    applied = _Application(runner, classes, adapter, placement, rule, strength, tallied).finish(patch, warnings)
    refuse_if(_faults(runner, classes, base, applied.checkpoint, adapter), summary)
    return applied


def best_placement(runner: Runner, classes: Classes, base: Checkpoint, adapter: Adapter) -> Placement:
    """An adapter seldom names its class, so try the likely ones until one has all its modules."""
    first = None
    for architecture in classes.candidates(base, adapter.model_class, adapter.config.task_type):
        placement = place(adapter, view_of(runner, base, architecture))
        if not placement.strangers:
            return placement
        first = first or placement
    assert first is not None
    return first


class _Application:
    def __init__(
        self,
        runner: Runner,
        classes: Classes,
        adapter: Adapter,
        placement: Placement,
        rule: DTypeRule,
        strength: float,
        tallied: bool,
    ) -> None:
        self.runner, self.classes, self.adapter, self.placement = runner, classes, adapter, placement
        self.rule, self.strength, self.tallied = rule, strength, tallied
        self.view, self.base = placement.view, placement.view.checkpoint
        self.notes = [*self.base.notes, *adapter.checkpoint.notes, *placement.notes]
        self.tensors = dict(self.base.tensors)
        self.actions = {key: Entry(tensor=key, action="copied") for key in self.tensors}

    def finish(self, patch: Patch | None, warnings: list[str]) -> Applied:
        changed = rebuilt_parameters(self.adapter, patch, self.placement) if patch else self._changed_parameters()
        config = config_after(self.classes, self.view, self.adapter.sidecar.config, changed)
        self.notes += ["Restored the fine-tune's config."] * bool(self.adapter.sidecar.config)
        if self.base.with_config(config).declared_class != self.base.declared_class:
            self._drop_old_head()
        config = self._store(changed, config)
        for key, change in self.placement.on_disk.items():
            weight = self.tensors[key]
            self._put({key: self._adapted(self._spec_after(weight, weight), key, weight, change)}, "merged")
        for key, value in {**self.placement.additions, **self.adapter.extra}.items():
            dtype = value.spec.dtype if patch else self._spec_after(value, self.tensors.get(key)).dtype
            self._put({key: cast(value, dtype, key)}, "replaced")

        checkpoint = Checkpoint(
            label=f"{self.base.label}+{self.adapter.label}",
            tensors=self.tensors,
            files=sidefiles.overlay(self.base.files, self.adapter.files, self.adapter.label),
            sources=self.base.sources + self.adapter.checkpoint.sources,
            notes=tuple(self.notes),
            warnings=(*self.base.warnings, *self.adapter.checkpoint.warnings, *warnings),
        ).with_config(config)
        rule = self.rule
        if patch:
            checkpoint = self._as_the_fine_tune(patch, checkpoint)
            rule = replace(rule, main=main_dtype(value.spec for value in checkpoint.tensors.values()))
        if rule.wanted or self.adapter.sidecar.config or rule != self.rule:
            config = with_dtype(config, rule.wanted or rule.main)
        tensors = {key: cast(value, rule.of(value.spec), key) for key, value in checkpoint.tensors.items()}
        unused = [Entry(tensor=key, action="dropped", reason="PEFT's spare copy") for key in self.placement.unused]
        return Applied(
            checkpoint=replace(checkpoint, tensors=tensors).with_config(config),
            placement=self.placement,
            account=[*self.actions.values(), *unused],
            spared=[key for key, value in checkpoint.tensors.items() if rule.spares(value.spec)],
            rebuilt=checkpoint if patch else None,
        )

    def _as_the_fine_tune(self, patch: Patch, checkpoint: Checkpoint) -> Checkpoint:
        architecture = self.classes.own(checkpoint)
        tensors = under_tuned_names(patch, view_of(self.runner, checkpoint, architecture))
        actions = {architecture.renamed(own.tensor) or own.tensor: own.action for own in self.actions.values()}
        kept = {architecture.renamed(key) or key: key for key in tensors}
        dropped = {
            key: own if own.action == "dropped" else Entry(tensor=key, action="dropped", reason="not in the fine-tune")
            for key, own in self.actions.items()
            if (architecture.renamed(own.tensor) or own.tensor) not in kept
        }
        self.actions = {
            key: Entry(tensor=key, action=actions.get(architecture.renamed(key) or key, "copied")) for key in tensors
        } | dropped
        return replace(checkpoint, tensors=tensors)

    def _changed_parameters(self) -> dict[str, Value]:
        """In PEFT's order: replacements first, then token rows, then the low-rank changes on top."""
        placement = self.placement
        values = {**self.view.tensors, **placement.replacements}
        changed = {name: cast(value, self._spec(name).dtype, name) for name, value in placement.replacements.items()}
        for name, (indices, rows) in placement.token_rows.items():
            changed[name] = values[name] = WithRows(self._spec(name), name, values[name], indices, rows)
        for name, change in placement.changes.items():
            changed[name] = self._adapted(self._spec(name), name, values[name], change)
            if change.factors.bias is not None:
                bias = f"{owner_of(name)}.bias"
                settings = (change.scale * self.strength, self._spec(bias).dtype, bias)
                changed[bias] = Computed(self._spec(bias), shifted, (values[bias], change.factors.bias), settings)
        return changed

    def _adapted(self, spec: Spec, name: str, weight: Value, change: Change) -> Adapted:
        return Adapted(spec, name, weight, change.factors, change.form, change.scale, self.strength, self.tallied)

    def _spec(self, name: str) -> Spec:
        old = self.view.tensors.get(name)
        return self._spec_after(self.placement.replacements.get(name) or self.view.tensors[name], old)

    def _spec_after(self, new: Value, old: Value | None) -> Spec:
        """PEFT trains its copies in fp32; the model keeps the dtypes that it had."""
        if not new.spec.is_float:
            return new.spec
        return new.spec.as_dtype(self.rule.of(old.spec if old else new.spec.as_dtype(self.rule.main)))

    def _drop_old_head(self) -> None:
        old = view_of(self.runner, self.base, self.classes.own(self.base))
        name, trunk = self.view.architecture.class_name, old.architecture.trunk
        self.notes.append(f"The output is a {name}.")
        for group in old.groups:
            if not (trunk and next(iter(group.loaded)).startswith(trunk)):
                for key in group.stored.keys() & self.view.unknown.keys():
                    del self.tensors[key]
                    self.actions[key] = Entry(tensor=key, action="dropped", reason=f"{name} has no use for it")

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
        self.tensors = {trunk * (key in bare) + key: value for key, value in self.tensors.items()}
        for key in bare:
            self.actions[key] = self.actions[key].model_copy(update={"tensor": trunk + key})

    def _action(self, names: Mapping[str, object]) -> str:
        placement = self.placement
        if any(name in placement.changes for name in names):
            return "merged"
        if any(name in placement.replacements or name in placement.token_rows for name in names):
            return "replaced"
        return "merged" if any(f"{owner_of(name)}.weight" in placement.changes for name in names) else "copied"

    def _put(self, tensors: Mapping[str, Value], action: str) -> None:
        self.tensors |= tensors
        self.actions |= {key: Entry(tensor=key, action=action) for key in tensors}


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
    before, after = view_of(runner, base, classes.own(base)), view_of(runner, output, architecture)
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
    own = classes.own(view.checkpoint)
    if own.class_name != architecture.class_name and any(name not in view.tensors for name in changed):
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
