"""`--text self`: what a model writes when it is sampled."""

import json
import random
from collections.abc import Iterator
from importlib.resources import files
from itertools import cycle, islice
from pathlib import Path

from regraft.data.conversations import Passage, Turn
from regraft.errors import RegraftError
from regraft.models.running.generation import answer
from regraft.models.running.model import RunningModel

_SHORTEST, _LONGEST, _PASSAGES_WANTED = 48, 224, 96
USUAL_PROMPT = 24
_TEMPERATURE_IN_USE = 0.7
"""Answers are drawn as they will be in use. Temperature 1 is a fair draw from all that a model knows."""
_MARK = "\ue000"
_TOOLS = {
    "get_weather": ("The forecast for a city.", ["city", "day"], "Will it rain in Oslo on Friday?"),
    "search_flights": (
        "Flights between two cities.",
        ["origin", "destination"],
        "Find me a flight from Rome to Cairo.",
    ),
    "convert_currency": ("An amount in another currency.", ["amount", "source", "target"], "What is 80 euros in yen?"),
    "create_event": ("Adds to the calendar.", ["title", "start"], "Put lunch with Maya in my calendar for noon."),
}


def written_by(model: RunningModel, tokens: int, seed: int, scratch: Path, *, is_broad: bool) -> list[Passage]:
    """About this many tokens of what a model is for: answers to requests, or for a base model continuations.

    With `is_broad`, a chat model also writes free text, and conversations of which it makes up both sides.
    """
    longest, rng = answer_length(tokens), random.Random(seed)
    is_chat = model.kind == "causal" and bool(model.tokenizer.chat_template)
    if model.kind != "causal" or (is_chat and not is_broad):
        kinds, temperature = [_requests(model, rng, is_chat)], _TEMPERATURE_IN_USE
    else:
        kinds, temperature = [_openings(rng), _random_words(model, rng)], 1
        kinds += [_requests(model, rng, True), _user_turns(model)] if is_chat else []
    prompts = list(islice(map(next, cycle(kinds)), max(tokens // (longest + USUAL_PROMPT), 12)))
    passages = answer(model, prompts, scratch, longest=longest, seed=seed, temperature=temperature)
    return [passage for passage in passages if passage.scored.strip()]


def answer_length(tokens: int) -> int:
    """Little text is spread over many short passages, for its variety."""
    return min(max(tokens // _PASSAGES_WANTED, _SHORTEST), _LONGEST)


def built_in(name: str, *, is_chat: bool = False) -> list[Passage]:
    """A file's lines as prompts. Each of its paragraphs begins with their kind, in brackets."""
    paragraphs = files("regraft.fitting").joinpath(f"{name}.txt").read_text(encoding="utf-8").split("\n\n")
    return [
        Passage((Turn("user", line),), is_chat, kind=heading.strip("[]"))
        for heading, *lines in map(str.splitlines, paragraphs)
        for line in lines
    ]


def _requests(model: RunningModel, rng: random.Random, is_chat: bool) -> Iterator[Passage]:
    prompts = built_in("requests", is_chat=is_chat)
    for name, (description, parameters, request) in _TOOLS.items() if is_chat else ():
        schema = {"type": "object", "properties": {key: {"type": "string", "description": key} for key in parameters}}
        tool = {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}
        prompt = Passage((Turn("user", request),), True, variables=json.dumps({"tools": [tool]}), kind="tool calls")
        prompts += [prompt] * 2 if _takes_tools(model, prompt, name) else []
    return cycle(rng.sample(prompts, len(prompts)))


def _takes_tools(model: RunningModel, prompt: Passage, name: str) -> bool:
    try:
        return name in model.encoder.format.rendered(prompt, to_be_answered=True)
    except RegraftError:
        return False


def _openings(rng: random.Random) -> Iterator[Passage]:
    prompts = built_in("openings")
    return cycle(rng.sample(prompts, len(prompts)))


def _random_words(model: RunningModel, rng: random.Random) -> Iterator[Passage]:
    """The vocabulary reflects the training text, so a token of it leads to any subject and language in that."""
    special = set(model.tokenizer.all_special_ids)
    tokens = [token for token in range(len(model.tokenizer)) if token not in special and model.embeds(token)]
    while True:
        word = model.tokenizer.decode([rng.choice(tokens)]).strip("\ufffd \n")
        yield Passage((Turn("user", word),), kind="prose")


def _user_turns(model: RunningModel) -> Iterator[Passage]:
    """Given its template up to where the user speaks, a chat model writes a request like those of its training."""
    opening = model.encoder.format.rendered(Passage((Turn("user", _MARK),), True)).partition(_MARK)[0]
    return cycle([Passage((Turn("user", opening),), kind="chat")])
