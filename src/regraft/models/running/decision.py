"""A laya or thx01 decision model that runs. The two share one architecture, which the laya package builds."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
import transformers

from regraft.checkpoint import sidefiles
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.decision import (
    CONFIG,
    answers_as_thx01,
    shipped_temperatures,
    size_bucket,
    with_settled_tokenizer,
)
from regraft.data.questions import TYPES, AskedQuestion
from regraft.engine import progress
from regraft.engine.job import Job
from regraft.engine.runner import Runner
from regraft.errors import RegraftError, refuse_if
from regraft.formats.jsonfiles import Json
from regraft.models.configs import NoClass, or_no_class
from regraft.models.running.examples import Example, batched_by_length
from regraft.tensors.loading import load
from regraft.tensors.value import Value

_FORWARD = ("input_ids", "attention_mask", "marker_pos", "marker_mask", "qtype", "position_ids", "option_ids")
# thx01 gives the options this many tokens each, their marker included, and the instructions this many.
_OPTION_TOKENS, _INSTRUCTION_TOKENS = 49, 24


def import_laya(label: str) -> Any:
    try:
        return import_module("laya.common")
    except ImportError:
        raise RegraftError(f"{label} is a decision model, which needs laya: pip install 'regraft[laya]'.") from None


@dataclass(frozen=True, eq=False)
class DecisionModel:
    laya: Any
    config: Json
    model: Any
    tokenizer: Any

    def encode(self, state: Any, question: Json, *, as_thx01: bool) -> tuple[Json, bool]:
        """One sequence, as the package would build it to answer, and whether the state was cut."""
        longest, budget = self.config.get("max_len", 512), self.config.get("head_max_len", 192)
        instructions, criteria = question["instructions"], question.get("criteria")
        if not isinstance(instructions, str):
            instructions = json.dumps(instructions, ensure_ascii=as_thx01)
        asked = {"t": question["type"], "ins": instructions, "crit": criteria}
        if question.get("labels") and not as_thx01:
            asked["labels"] = question["labels"]
        if as_thx01 and self.config.get("auto_head_budget", True):
            options = self.tokenizer([f" {text}" for text in self.laya.render_options(asked)], add_special_tokens=False)
            needed = _INSTRUCTION_TOKENS + sum(min(len(ids) + 1, _OPTION_TOKENS) for ids in options.input_ids)
            budget = min(max(budget, needed), longest // 2)
        ids, markers, cut, *layout = self.laya.build_sequence(
            self.tokenizer,
            state,
            asked,
            longest,
            budget,
            option_order=question.get("option_order"),
            truncate_left=isinstance(state, list) and not as_thx01,
            return_truncation_stats=True,
            return_layout=self.laya.uses_parallel_layout(self.config),
        )
        item = {"ids": ids, "markers": markers, "qtype": TYPES.index(question["type"])}
        return item | ({"layout": layout[0]} if layout else {}), cut["truncated"]

    def embeds(self, token: int) -> bool:
        return token < len(self.model.encoder.get_input_embeddings().weight)

    def logits(self, items: Sequence[Json], title: str) -> list[list[float]]:
        """For each encoded question, a logit for each of its options."""
        logits: dict[int, list[float]] = {}
        examples = [Example({"input_ids": item["ids"]}, passage=index) for index, item in enumerate(items)]
        device = self.model.encoder.device
        with progress.steps(title, len(items)) as advance, torch.no_grad():
            for batch in batched_by_length(examples):
                indexes = [example.passage for example in batch.examples]
                inputs = self.laya.collate_items([[items[at] for at in indexes]], self.tokenizer.pad_token_id or 0)
                rows, _ = self.model(**{name: inputs[name].to(device) for name in _FORWARD if name in inputs})
                logits |= zip(indexes, rows.tolist(), strict=True)
                advance(len(indexes))
        return [logits[index][: len(item["markers"])] for index, item in enumerate(items)]

    def close(self) -> None:
        self.model.to("meta")

    def calibrated_logits(self, questions: Sequence[AskedQuestion]) -> list[torch.Tensor]:
        """Each question's logits over its temperature, so that their softmax is what the package answers."""
        items, as_thx01 = [], answers_as_thx01(self.config)
        for question in questions:
            try:
                items.append(self.encode(question.state, question.definition, as_thx01=as_thx01)[0])
            except (TypeError, ValueError) as error:
                raise RegraftError(f"{question.place} has content that laya refuses: {error}") from None
        logits = self.logits(items, "Answering questions")
        by_type, by_bucket = shipped_temperatures(self.config)
        kinds = (question.definition["type"] for question in questions)
        return [
            torch.tensor(row) / by_bucket.get(size_bucket(kind, len(row)), by_type.get(kind, 1.0))
            for kind, row in zip(kinds, logits, strict=True)
        ]


def load_decision(runner: Runner, checkpoint: Checkpoint) -> DecisionModel:
    label, config, tensors = checkpoint.label, checkpoint.json(CONFIG), checkpoint.root_tensors
    laya = import_laya(label)
    if absent := [key for key in ("encoder", "head_layers") if key not in config]:
        raise RegraftError(f"{CONFIG} in {label} lacks `{absent[0]}`, so neither laya nor thx01 loads it.")
    specs = [value.spec for value in tensors.values()]
    need = sum(spec.as_dtype("float32").nbytes + spec.nbytes for spec in specs)
    runner.require_memory(f"Running {label}", need, here=True)
    files = sidefiles.select(with_settled_tokenizer(checkpoint), ("encoder/*", "tokenizer/*"))
    try:
        with sidefiles.as_folder(files) as folder, or_no_class():
            # Like the two packages, go to the encoder that the config names for a part that the folder lacks.
            encoder, words = (
                str(folder / part) if (folder / part).exists() else config["encoder"]
                for part in ("encoder", "tokenizer")
            )
            laya.uses_parallel_layout(config)
            tokenizer = transformers.AutoTokenizer.from_pretrained(words, trust_remote_code=False)
            model = laya.build_model(config, encoder, pretrained=False)
    except NoClass as reason:
        raise RegraftError(f"{label} cannot be built as a decision model: {reason}") from None
    if None in (tokenizer.cls_token_id, tokenizer.sep_token_id, tokenizer.mask_token_id):
        raise RegraftError(f"The tokenizer of {label} lacks a CLS, SEP or MASK token, which a decision model needs.")
    refuse_if(_misfits(model.state_dict(), tensors), f"{label} is not the model that its config describes")
    jobs = [Job(load, (value, torch.float32), 0) for value in tensors.values()]
    model.float().load_state_dict(dict(zip(tensors, runner.run("Loading", jobs, here=True), strict=True)))
    return DecisionModel(laya, config, model.to(runner.device).eval().requires_grad_(False), tokenizer)


def _misfits(expected: Mapping[str, torch.Tensor], stored: Mapping[str, Value]) -> list[str]:
    problems = [f"{name} is missing." for name in expected if name not in stored]
    for name, value in stored.items():
        if name not in expected:
            problems.append(f"{name} has no place in it.")
        elif value.spec.shape != (shape := tuple(expected[name].shape)):
            problems.append(f"{name} has the shape {value.spec.shape}, not {shape}.")
    return problems
