"""How a merge is prompted and where it stops: its tokenizer's source, its chat template and its stop tokens."""

from collections.abc import Iterator
from dataclasses import replace

from regraft import wording
from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.config import changed_fields, text_field, with_field
from regraft.checkpoint.special_tokens import eos_token
from regraft.merging.alignment.lineage import Lineage
from regraft.merging.templates import END_OF_TURN, choose_template, with_template
from regraft.models.vocabulary import ROLES, Vocabulary
from regraft.workspace import Workspace

_EOS = "eos_token_id"
_SETTINGS = (*(f"{role}_token" for role in ROLES), "add_bos_token", "add_eos_token", "add_prefix_space")


def chat_models(lineage: Lineage) -> list[str]:
    """The tuned models with a chat template of their own, the heaviest first."""
    inherited = lineage.ancestor.chat_templates if lineage.ancestor else {}
    return [name for name, model in lineage.tuned.items() if model.chat_templates not in ({}, inherited)]


def choose_giver(work: Workspace, lineage: Lineage, lead: str, of_lead: Checkpoint) -> str:
    """The model whose tokenizer, template and generation config the output starts from."""
    if chats := chat_models(lineage):
        return chats[0]
    ours = work.vocabulary(of_lead)
    for name, model in lineage.tuned.items() if ours.stored else ():
        theirs = work.vocabulary(model)
        if theirs.stored not in (None, ours.stored) and theirs.ids.keys() > ours.ids.keys():
            return name
    changed = (name for name, model in lineage.tuned.items() if lineage.ancestor and _is_changed(model, of_lead))
    return next(changed, lead)


def inherit_prompting(
    work: Workspace, output: Checkpoint, lineage: Lineage, giver: Checkpoint, template: str | None
) -> Checkpoint:
    """Give the output, which has its tokenizer by now, a template and every tuned model's stop tokens.

    `template` is the recipe's.
    """
    chats = chat_models(lineage)
    if not work.vocabulary(giver).stored:  # Its ids are the lead's, and aligning the tokens has passed it by.
        generation = sidefiles.select(giver.files, (sidefiles.GENERATION_CONFIG,))
        output = replace(output, files={**output.files, **generation})
    if chats and not template:
        chosen = giver if giver.label in chats else lineage.tuned[chats[0]]
        if output.chat_templates != chosen.chat_templates and (default := chosen.chat_templates.get("default")):
            output = replace(output, files=with_template(output, default))
        if others := [name for name in chats if lineage.tuned[name].chat_templates != chosen.chat_templates]:
            work.warnings.append(
                f"The chat templates of {chosen.label} and {wording.listing(others)} differ. The output has that of "
                f"{chosen.label}; --files-from picks another model."
            )
        elif lineage.ancestor or len(chats) < len(lineage.tuned):
            work.notes.append(f"The output has the chat template of {chosen.label}.")
    # An ancestor's stop tokens count only as far as a tuned model has kept them.
    ending = sorted(lineage.tuned.values(), key=lambda model: model is not giver)
    return _with_stops(work, output, ending, END_OF_TURN.get(template or ""))


def with_recipe_template(work: Workspace, output: Checkpoint, wanted: str, merged: list[Checkpoint]) -> Checkpoint:
    if template := choose_template(wanted, merged):
        return replace(output, files=with_template(output, template))
    work.warnings.append("chat_template is auto, and no model has one.")
    return output


def prompting_lost(work: Workspace, model: Checkpoint, output: Checkpoint, *, template: bool) -> Iterator[str]:
    if template and model.chat_templates not in ({}, output.chat_templates):
        yield "the chat template"
    vocabulary = work.vocabulary(output)
    if set(_stops(work, model, vocabulary)) - set(_stops(work, output, vocabulary)):
        yield "the stop tokens"


def _is_changed(model: Checkpoint, lead: Checkpoint) -> bool:
    """Whether it states other special tokens or generation settings. What it leaves unsaid is unchanged."""
    theirs, ours = (side.json(sidefiles.TOKENIZER_CONFIG) for side in (model, lead))
    generation = changed_fields(lead.json(sidefiles.GENERATION_CONFIG), model.json(sidefiles.GENERATION_CONFIG))
    return (
        any(theirs.get(key) not in (None, ours.get(key)) for key in _SETTINGS)
        or any(after is not None for _, _, after in generation)
        or text_field(model.config, _EOS) not in (None, text_field(lead.config, _EOS))
    )


def _with_stops(work: Workspace, output: Checkpoint, models: list[Checkpoint], end_of_turn: str | None) -> Checkpoint:
    generates = any(sidefiles.GENERATION_CONFIG in model.files or model.chat_templates for model in (output, *models))
    is_settled = all(_stated_stops(model) == _stated_stops(output) for model in models) and not output.chat_templates
    if not generates or is_settled:
        return output
    vocabulary = work.vocabulary(output)
    of_models = [_stops(work, model, vocabulary) for model in models]
    stops = _distinct([*(number for numbers in of_models for number in numbers), vocabulary.id_of(end_of_turn)])
    if not stops:
        return output
    if len({frozenset(numbers) for numbers in of_models if numbers}) > 1:
        shown = wording.listing(vocabulary.token_at(number) or f"id {number}" for number in stops)
        work.notes.append(f"The models stop at different tokens, so the output stops at each: {shown}.")
    if set(stops) == set(output.stop_ids):
        return output
    if type(first := text_field(output.config, _EOS)) is int and first not in stops:
        output = output.with_config(with_field(output.config, _EOS, stops[0]))  # Some classes take only one.
    return output.with_stops(stops)


def _stated_stops(model: Checkpoint) -> tuple[list[int], str | None]:
    """The ids at which `generate` stops, and the tokenizer's own end token."""
    return model.stop_ids, eos_token(model.files, model.label)


def _stops(work: Workspace, model: Checkpoint, output: Vocabulary) -> list[int]:
    """A model's stop tokens by the output's ids. A model without a tokenizer has the output's."""
    own = work.vocabulary(model)
    if output.stored and own.stored not in (None, output.stored):
        return _distinct([output.id_of(own.token_at(number)) for number in own.stops])
    return _distinct([*model.stop_ids, output.id_of(eos_token(model.files, model.label))])


def _distinct(ids: list[int | None]) -> list[int]:
    return [number for number in dict.fromkeys(ids) if number is not None]
