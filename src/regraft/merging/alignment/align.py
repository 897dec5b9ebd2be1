"""Alignment before arithmetic: after it, equal places in the models' tensors mean the same."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint, Unrounded
from regraft.checkpoint.config import stated_depths
from regraft.checkpoint.sidefiles import SideFiles
from regraft.formats.receipt import Entry
from regraft.inputs import Model
from regraft.merging.alignment.configs import config_changes, inherit_config
from regraft.merging.alignment.labels import align_labels
from regraft.merging.alignment.lineage import Lineage
from regraft.merging.alignment.names import align_names
from regraft.merging.alignment.prompting import (
    choose_giver,
    inherit_prompting,
    prompting_lost,
    with_recipe_template,
)
from regraft.merging.alignment.side_files import compare_settings, inherit_settings, left_out_folders, shown_changes
from regraft.merging.alignment.tokens import align_tokens, with_tokens_of
from regraft.merging.parents import Parents
from regraft.merging.recipes.problems import RecipeProblems
from regraft.merging.recipes.recipe import Recipe
from regraft.models.roles import DRAFT, draft_tensors
from regraft.models.tokenizer_steps import with_lost_steps
from regraft.tensors.names import depths_of, layers_of
from regraft.workspace import Workspace


@dataclass(frozen=True)
class Aligned:
    work: Workspace
    models: dict[str, Checkpoint]
    lead: str
    """The output has this model's class, names and order of labels. In `models` it has the output's side files."""
    files_from: str
    """The model that gave the tokenizer, the chat template and the generation config."""
    lead_files: SideFiles
    """The lead's own side files."""
    conflicts: list[str]
    """Why no side files suit all the models. They are refused together with any tensors that do not fit."""
    dropped: list[Entry]
    new_head: frozenset[str]
    """These are the tensors of a task's head, where the base is of another task."""
    _unloaded: dict[str, frozenset[str]] = field(default_factory=dict)

    def runnable(self, name: str) -> Checkpoint:
        """A model as it runs by itself, under its own config and template, but with the output's token ids."""
        model = replace(self.models[name], files=self.lead_files) if name == self.lead else self.models[name]
        return with_tokens_of(self.work, self.models[self.lead], model)

    def unloaded(self, name: str) -> frozenset[str]:
        """Return the tensors of a model's root weights that its class does not load."""
        if name not in self._unloaded:
            model = self.models[name]
            architecture = self.work.classes.own(model)
            from regraft.models.view import view_of

            if architecture.unchecked:
                self._unloaded[name] = frozenset(draft_tensors(model))
            else:
                unknown = view_of(self.work.runner, model, architecture).unknown
                self._unloaded[name] = frozenset(unknown.keys() & model.root_tensors.keys())
        return self._unloaded[name]

    def draft_layers(self, name: str) -> set[str]:
        """Return the tensors that are numbered as layers, and lie beyond those that the model runs."""
        model = self.models[name]
        depths, places = depths_of(model.tensors), layers_of(model.tensors)
        # Asking the class takes seconds, so that is left out for a lone stack which the config explains.
        stated = stated_depths(model.config)
        if not stated or (len(depths) == 1 and stated.issuperset(depths.values()) and not draft_tensors(model)):
            return places.keys() & draft_tensors(model)
        loaded = depths_of(model.tensors.keys() - self.unloaded(name))
        return {key for key, place in places.items() if DRAFT.search(key) or place.layer >= loaded.get(place.stack, 0)}

    def depth(self, name: str, stack: str) -> int:
        return depths_of(self.models[name].tensors.keys() - self.draft_layers(name)).get(stack, 0)


def align(work: Workspace, parents: Parents, recipe: Recipe, problems: RecipeProblems) -> Aligned:
    given = {name: _load(work, model) for name, model in parents.models.items()}
    if parents.base:
        given[parents.base] = _base_as_trained_on(work, parents, given[parents.base])
    lead, merged = _lead_of(work, parents, given), parents.merged
    base = parents.base if recipe.method.base != "none" else None
    if folders := left_out_folders(given[lead]):
        work.notes.append(f"Left out {wording.listing(folders)} of {lead}: they hold other copies of its weights.")

    named = align_names(work, given, lead, merged, base)
    models = named.models | align_labels(work, {name: named.models[name] for name in (lead, *merged)}, problems)
    problems.raise_if_any()
    lineage, own_files = Lineage.of(recipe, given, parents.base, lead), models[lead].files
    source = recipe.tokenizer and recipe.tokenizer.source
    giver = source or parents.files_from or choose_giver(work, lineage, lead, given[lead])
    tuned = () if source or parents.files_from else lineage.tuned
    models = align_tokens(work, models, lead, merged, parents.base, recipe.tokenizer, giver, tuned)
    output, conflicts = models[lead], replace(problems, refusals=[])
    for original in dict.fromkeys((giver, lead)):  # A fine-tune's tokenizer, or a union, was saved by transformers.
        files, notes = with_lost_steps(work.vocabulary(output).load, given[original].files, output.files, giver)
        output = replace(output, files=files)
        work.notes += notes
    if recipe.chat_template:
        output = with_recipe_template(work, output, recipe.chat_template, [given[name] for name in merged])
    if parents.files_from:
        work.warnings += _left_behind(work, output, lineage, recipe)
    else:
        output = inherit_config(work, output, lineage, conflicts, sliced=_is_sliced(recipe))
        output = inherit_prompting(work, output, lineage, given[giver], recipe.chat_template)
        output = inherit_settings(work, output, lineage)
    others = {name: model for name, model in lineage.tuned.items() if name != lead}
    compare_settings(output, others, conflicts, is_chosen=bool(parents.files_from))
    models[lead] = output
    models = {name: _still_unrounded(given[name], model) for name, model in models.items()}
    return Aligned(work, models, lead, giver, own_files, conflicts.refusals, named.dropped, named.new_head)


def _left_behind(work: Workspace, output: Checkpoint, lineage: Lineage, recipe: Recipe) -> Iterator[str]:
    """What the other models lose where the user has named the one that gives the files."""
    for name, model in lineage.tuned.items():
        topics = list(prompting_lost(work, model, output, template=not recipe.chat_template))
        if changes := list(config_changes(work, output, model, sliced=_is_sliced(recipe))):
            topics.append(shown_changes(changes))
        if topics:
            yield f"The output has the files of {output.label}. Those of {name} differ in {'; '.join(topics)}."


def _is_sliced(recipe: Recipe) -> bool:
    return any(module.is_sliced for module in recipe.modules)


def _still_unrounded(given: Checkpoint, aligned: Checkpoint) -> Checkpoint:
    """Follow a model's unrounded tensors to their new names. One whose rows have moved has no origins to match."""
    if not given.unrounded:
        return aligned
    names = {id(value): name for name, value in given.tensors.items()}
    unrounded = {}
    for name, value in aligned.tensors.items():
        if (old := names.get(id(value), name)) in given.unrounded:
            unrounded[name] = given.unrounded[old] if id(value) in names else Unrounded(given.unrounded[old].dtype)
        elif old not in given.tensors and value.spec.dtype == "float32":
            unrounded[name] = Unrounded(given.dtype)
    return replace(aligned, unrounded=unrounded)


def _base_as_trained_on(work: Workspace, parents: Parents, base: Checkpoint) -> Checkpoint:
    """QLoRAs are changes to their rounded base. Taken from the stored one, each change would hold that rounding."""
    tuned = [parents.models[name] for name in parents.merged if name != parents.base]
    if not tuned or not all(model.adapters and _places(model.base) == _places(base) for model in tuned):
        return base
    from regraft.adapters.bitsandbytes import trained_base_as
    from regraft.adapters.merge import apply_adapter

    if not all(trained_base_as(base, model.adapters[0]) for model in tuned):
        return base
    first, *rest = (
        apply_adapter(work.runner, work.classes, base, model.adapters[0], any_base=work.any_base).base
        for model in tuned
    )
    return first if all(other.tensors == first.tensors for other in rest) else base


def _places(model: Checkpoint) -> list[Path]:
    return [source.location.path.resolve() for source in model.sources]


def _load(work: Workspace, model: Model) -> Checkpoint:
    """Load a model. What is said of applying its adapters gets its name, since there may be several such models."""
    known = len(work.notes)
    checkpoint = work.load(model)
    work.notes[known:] = [note if note in model.base.notes else f"{model.label}: {note}" for note in work.notes[known:]]
    return checkpoint


def _lead_of(work: Workspace, parents: Parents, models: dict[str, Checkpoint]) -> str:
    if parents.files_from or not parents.base:
        return parents.files_from or parents.merged[0]
    base, tuned = models[parents.base], [name for name in parents.merged if name != parents.base]
    classes = {models[name].declared_class for name in tuned}
    is_one_family = all(models[name].config.get("model_type") == base.config.get("model_type") for name in tuned)
    if is_one_family and len(classes) == 1 and base.declared_class and not classes & {None, base.declared_class}:
        work.notes.append(f"The base is not a {classes.pop()}, so the class and side files come from {tuned[0]}.")
        return tuned[0]
    return parents.base
