"""A classifier's rows in one order of labels."""

from collections.abc import Mapping
from dataclasses import replace

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import unnamed_labels, with_labels
from regraft.formats.jsonfiles import Json
from regraft.merging.recipes.problems import RecipeProblems
from regraft.models.roles import token_tables
from regraft.tensors.names import is_inner, owner_of
from regraft.tensors.rows import gather_rows
from regraft.workspace import Workspace


def align_labels(work: Workspace, models: Mapping[str, Checkpoint], problems: RecipeProblems) -> dict[str, Checkpoint]:
    """The first model that names its labels sets their order. The first model of all gives the config."""
    labels = {name: _labels_of(model.config) for name, model in models.items()}
    named = {name: theirs for name, theirs in labels.items() if theirs != unnamed_labels(len(theirs))}
    if not named or all(theirs == next(iter(named.values())) for theirs in labels.values()):
        return dict(models)
    lead = next(iter(models))
    heads = {name: _head_of(work, model, models[lead], len(labels[name]), problems) for name, model in models.items()}
    if (first := next((name for name in named if heads[name]), None)) is None:
        return dict(models)
    wanted, aligned = labels[first], dict(models)
    for name, model in models.items():
        theirs = labels[name]
        if not heads[name] or theirs == wanted:
            continue
        if name not in named and len(theirs) == len(wanted):
            work.warnings.append(f"{name} does not name its labels, so they are taken to be in the order of {first}.")
        elif (order := _order(theirs, wanted)) is None:
            problems.refuse(
                f"{name} has the labels [{wording.listing(theirs, 8)}]; {first} has [{wording.listing(wanted, 8)}]. "
                "Merge models with the same labels."
            )
        elif order != sorted(order):
            work.notes.append(f"Put the labels of {name} in the order of {first}: {wording.listing(wanted, 8)}.")
            tensors = dict(model.tensors)
            for key in heads[name]:
                # A detector has one more row, for "no object".
                tensors[key] = gather_rows([tensors[key]], [*order, *range(len(order), tensors[key].spec.shape[0])])
            aligned[name] = replace(model, tensors=tensors)
    if lead != first and heads[lead]:
        aligned[lead] = aligned[lead].with_config(with_labels(models[lead].config, wanted))
    return aligned


def _labels_of(config: Json) -> list[str]:
    stored = config.get("id2label")
    if isinstance(stored, dict) and stored:
        return [str(stored.get(str(place), f"LABEL_{place}")) for place in range(len(stored))]
    count = config.get("num_labels")
    return unnamed_labels(count if type(count) is int and count < 1 << 20 else 2)


def _order(theirs: list[str], wanted: list[str]) -> list[int] | None:
    """Find each wanted label's place among a model's."""
    for spelt in (str, lambda label: label.strip().casefold()):
        places = {spelt(label): place for place, label in enumerate(theirs)}
        if len(places) == len(theirs) and sorted(places) == sorted(map(spelt, wanted)):
            return [places[spelt(label)] for label in wanted]
    return None


def _head_of(work: Workspace, model: Checkpoint, lead: Checkpoint, count: int, problems: RecipeProblems) -> list[str]:
    """Find the tensors with a row for each label: those that grow when the class is given one more."""
    classes = work.classes
    architecture = classes.like(model, classes.own(lead))
    if architecture.unchecked:
        tables = {table.name for table in token_tables(model)}
        fitting = [key for key, value in model.root_tensors.items() if value.spec.shape[:1] == (count,)]
        head = [key for key in fitting if not is_inner(key) and key not in tables and "emb" not in key]
        if len(modules := dict.fromkeys(map(owner_of, head))) > 1:
            problems.refuse(
                f"The labels of {model.label} must be aligned, and any of {wording.listing(modules)} could be its head."
            )
        return head
    more = with_labels(model.config, unnamed_labels(count + 1))
    larger = classes.like(model.with_config(more), architecture)
    grown = {name for name, shape in architecture.shapes.items() if larger.shapes.get(name, shape)[:1] != shape[:1]}
    return [key for key in model.tensors if architecture.renamed(key) in grown]
