"""Alignment before arithmetic: after it, equal places in the models' tensors mean the same."""

from dataclasses import dataclass, replace

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.merging.alignment.labels import align_labels
from regraft.merging.alignment.names import Named, align_names
from regraft.merging.alignment.side_files import compare_configs, compare_prompting, left_out_folders
from regraft.merging.alignment.tokens import align_tokens
from regraft.merging.parents import Parents
from regraft.merging.recipes.recipe import Recipe
from regraft.merging.templates import choose_template, with_template
from regraft.merging.workbench import Workbench

# The recipe that made an input would be untrue of the output.
_OLD_RECIPE = "mergekit_config.yml"


@dataclass(frozen=True, kw_only=True)
class Aligned(Named):
    lead: str
    """The model whose side files the output has, and which so sets the names, the token ids and the labels' order."""


def align(bench: Workbench, inputs: Parents, recipe: Recipe) -> Aligned:
    given = inputs.checkpoints(bench)
    for model in given.values():
        bench.notes.extend(model.notes)
        bench.findings.warnings.extend(model.warnings)
    lead, merged = _lead_of(bench, inputs, given), inputs.merged
    base = inputs.base if recipe.method.base != "none" else None
    others = {name: given[name] for name in merged if name != lead}
    compare_configs(bench, given[lead], others, sliced=any(module.is_sliced for module in recipe.modules))
    giver = (recipe.tokenizer and recipe.tokenizer.source) or lead
    rest = {name: given[name] for name in merged if name != giver}
    compare_prompting(bench, given[giver], rest, template=recipe.chat_template is None)
    if folders := left_out_folders(given[lead]):
        bench.notes.append(f"Left out {wording.listing(folders)} of {lead}: a sub-folder with weights is not carried.")

    named = align_names(bench, given, lead, merged, base)
    models = named.models | align_labels(bench, {name: named.models[name] for name in (lead, *merged)})
    bench.findings.stop_at_problems()
    models = align_tokens(bench, models, lead, merged, inputs.base, recipe.tokenizer)
    files = models[lead].files
    if recipe.chat_template:
        if template := choose_template(recipe.chat_template, (given[name] for name in merged)):
            files = with_template(models[lead], template)
        else:
            bench.findings.warn("chat_template is auto, and no model has one.")
    models[lead] = replace(models[lead], files={name: own for name, own in files.items() if name != _OLD_RECIPE})
    return Aligned(models, named.dropped, named.new_head, lead=lead)


def _lead_of(bench: Workbench, inputs: Parents, models: dict[str, Checkpoint]) -> str:
    if inputs.files_from or not inputs.base:
        return inputs.files_from or inputs.merged[0]
    base, tuned = models[inputs.base], [models[name] for name in inputs.merged if name != inputs.base]
    classes = {model.declared_class for model in tuned}
    is_one_family = all(model.config.get("model_type") == base.config.get("model_type") for model in tuned)
    if is_one_family and len(classes) == 1 and base.declared_class and not classes & {None, base.declared_class}:
        bench.notes.append(
            f"The base is not a {classes.pop()}, so the class and side files come from {tuned[0].label}."
        )
        return tuned[0].label
    return inputs.base
