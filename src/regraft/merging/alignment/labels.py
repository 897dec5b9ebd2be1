"""A classifier's rows in one order of labels."""

from collections.abc import Mapping
from dataclasses import replace

from regraft import wording
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import unnamed_labels, with_labels
from regraft.formats.jsonfiles import Json
from regraft.merging.workbench import Workbench
from regraft.models.roles import token_tables
from regraft.tensors.names import is_inner, owner_of
from regraft.tensors.rows import gather_rows


def align_labels(bench: Workbench, models: Mapping[str, Checkpoint]) -> dict[str, Checkpoint]:
    """The first model that names its labels sets their order. The first model of all gives the config."""
    labels = {name: _labels_of(model.config) for name, model in models.items()}
    named = {name: own for name, own in labels.items() if own != unnamed_labels(len(own))}
    if not named or all(own == next(iter(named.values())) for own in labels.values()):
        return dict(models)
    lead = next(iter(models))
    heads = {name: _head_of(bench, model, models[lead], len(labels[name])) for name, model in models.items()}
    if (first := next((name for name in named if heads[name]), None)) is None:
        return dict(models)
    wanted, aligned = labels[first], dict(models)
    for name, model in models.items():
        own = labels[name]
        if not heads[name] or own == wanted:
            continue
        if name not in named and len(own) == len(wanted):
            bench.findings.warn(f"{name} does not name its labels, so they are taken to be in the order of {first}.")
        elif (order := _order(own, wanted)) is None:
            bench.findings.refuse(
                f"{name} has the labels [{wording.listing(own, 8)}]; {first} has [{wording.listing(wanted, 8)}]. "
                "Merge models with the same labels."
            )
        elif order != sorted(order):
            bench.notes.append(f"Put the labels of {name} in the order of {first}: {wording.listing(wanted, 8)}.")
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


def _order(own: list[str], wanted: list[str]) -> list[int] | None:
    """Each wanted label's place among a model's own."""
    for spelt in (str, lambda label: label.strip().casefold()):
        places = {spelt(label): place for place, label in enumerate(own)}
        if len(places) == len(own) and sorted(places) == sorted(map(spelt, wanted)):
            return [places[spelt(label)] for label in wanted]
    return None


def _head_of(bench: Workbench, model: Checkpoint, lead: Checkpoint, count: int) -> list[str]:
    """The tensors with a row for each label: those that grow when the class is given one more."""
    classes = bench.classes
    architecture = classes.like(model, classes.own(lead))
    if architecture.unchecked:
        tables = {table.name for table in token_tables(model)}
        fitting = [key for key, value in model.tensors.items() if value.spec.shape[:1] == (count,)]
        found = [key for key in fitting if not is_inner(key) and key not in tables and "emb" not in key]
        if len(modules := dict.fromkeys(map(owner_of, found))) > 1:
            bench.findings.refuse(
                f"The labels of {model.label} must be aligned, and any of {wording.listing(modules)} could be its head."
            )
        return found
    more = with_labels(model.config, unnamed_labels(count + 1))
    larger = classes.like(model.with_config(more), architecture)
    grown = {name for name, shape in architecture.shapes.items() if larger.shapes.get(name, shape)[:1] != shape[:1]}
    return [key for key in model.tensors if architecture.renamed(key) in grown]
