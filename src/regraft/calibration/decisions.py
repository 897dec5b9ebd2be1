"""A laya or thx01 decision model. Its temperatures are in its config."""

import json
import math
import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from regraft import wording
from regraft.calibration import temperatures
from regraft.calibration.arguments import LOADER_BOUNDS
from regraft.calibration.labels import LabelForm, target_of
from regraft.calibration.task import Question, Saved, Task, Unencodable, require_known, require_unicode
from regraft.calibration.temperatures import SIZES, Calibration
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.decision import CONFIG, TYPES, with_settled_tokenizer
from regraft.data.tables import BadRow, Row, as_number, as_text, converted, folded, lowered, unpacked
from regraft.engine.job import seed_for
from regraft.engine.writer import Plan
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json, dump_json
from regraft.models.running.decision import DecisionModel, import_laya, load_decision

_THX01_KEYS = {"auto_head_budget", "tournament_above"}
_OF_THE_OLD_FIT = {"abstention_thresholds", "laya_train_calibration"}
_Answered = tuple[Json, list[float]]


class Decisions(Task[DecisionModel]):
    kind = "decision"

    def read(self, checkpoint: Checkpoint) -> list[Question]:
        import_laya(checkpoint.label)
        self._narrow_settings()
        config = checkpoint.json(CONFIG)
        self.earlier = _shipped(config)
        self._as_thx01 = self.settings.rule == "thx01" or not _THX01_KEYS.isdisjoint(config)
        self._unanswered = 0
        questions = [
            Question(at, (self.rows[at].fields["state"], asked, len(target)), target, asked["type"])
            for at, answered in enumerate(converted(self.rows, self._answered))
            for name, own in answered.items()
            for asked, target in self._drawn(own, f"{at}:{name}")
        ]
        if not questions:
            raise RegraftError("No row has a question with a `gold` answer.")
        if self._unanswered:
            self.notes.append(f"Left out {wording.count(self._unanswered, 'question')} with no gold answer.")
        most = config.get("tournament_above", 24)
        if self._as_thx01 and most and any(one.type == "choice" and len(one.target) > most for one in questions):
            self.warnings.append(
                f"thx01 answers a choice of more than {most} options in two smaller rounds, but these were scored in "
                f"one. Pass --shuffle-options 5:{most} to fit the sizes that it uses."
            )
        return questions

    def load(self, checkpoint: Checkpoint) -> DecisionModel:
        return load_decision(self.runner, checkpoint)

    def encode(self, content: tuple[Any, Json, int]) -> tuple[Json, bool]:
        state, question, options = content
        if options < 2:
            raise Unencodable("one option")
        try:
            require_unicode(json.dumps([state, question], ensure_ascii=False))
            item, is_cut = self.live.encode(state, question, as_thx01=self._as_thx01)
        except (TypeError, ValueError) as error:
            raise Unencodable(f"content that laya refuses: {error}") from None
        if len(item["markers"]) < options:
            raise Unencodable("more options than fit in max_len")
        require_known(item["ids"], self.live.model.encoder.get_input_embeddings())
        return item, is_cut

    def logits(self, inputs: list[Json]) -> list[list[float]]:
        return self.in_batches(inputs, lambda item: len(item["ids"]), self.live.logits)

    def save(self, checkpoint: Checkpoint, calibration: Calibration) -> Saved:
        is_thx01 = self.settings.rule == "thx01"
        fallback = 1.0 if is_thx01 else calibration.temperature
        types = {name: calibration.types.get(name, fallback) for name in TYPES}
        asked = {question.type for question in self.questions}
        if absent := [name for name in TYPES if name not in asked]:
            self.warnings.append(f"The data has no {' or '.join(absent)} questions, so they get T = {fallback:.3g}.")
        # Both are replaced whole, because an old bucket would override a new value for its type.
        fitted = {"temperature": list(types.values()), "temperature_by_options": calibration.buckets}
        files = dict(checkpoint.files) if is_thx01 else with_settled_tokenizer(checkpoint)
        if files != checkpoint.files:
            self.notes.append("Saved the tokenizer's config as laya rewrites it, so that loading leaves it unchanged.")
        if files.pop(temperatures.FILE, None):
            self.notes.append(f"Left out {temperatures.FILE}, which holds the old temperatures.")
        config = checkpoint.json(CONFIG) | fitted
        training = config.get("training")
        if isinstance(training, dict) and (stale := sorted(_OF_THE_OLD_FIT & training.keys())):
            config["training"] = {key: value for key, value in training.items() if key not in stale}
            self.notes.append(f"Left {wording.listing(stale)} out of the config, as true only of the old temperatures.")
        files[CONFIG] = dump_json(config)
        return Saved(replace(checkpoint, files=files), calibration.model_copy(update={"types": types}))

    def plan(self, checkpoint: Checkpoint, shard_size: int) -> Plan:
        """Neither package reads shards."""
        return Plan({"model.safetensors": checkpoint.tensors}, checkpoint.files)

    def _narrow_settings(self) -> None:
        settings = self.settings
        if settings.by or settings.link == "sigmoid":
            raise RegraftError(
                "A decision model's loader takes a softmax for each question type and option count, so "
                f"{'--by' if settings.by else '--link sigmoid'} cannot be used."
            )
        low, high = max(settings.min_temperature, LOADER_BOUNDS[0]), min(settings.max_temperature, LOADER_BOUNDS[1])
        if low >= high:
            raise RegraftError("A decision model's loader takes temperatures from 0.5 to 5. Give bounds within those.")
        self.settings = replace(settings, min_temperature=low, max_temperature=high)

    def _answered(self, row: Row) -> dict[str, _Answered]:
        if row.need("state") is None:
            raise BadRow("has no state")
        questions, gold = (_by_id(row, column) for column in ("questions", "gold"))
        if stray := [name for name in gold if name not in questions]:
            raise BadRow(f"has a gold answer for {stray[0]!r}, which is not among its questions")
        self._unanswered += len(questions) - len(gold)
        answered = {}
        for name, label in gold.items():
            try:
                answered[name] = self._question(questions[name], label)
            except BadRow as error:
                raise BadRow(f"asks {name!r}, which {error}") from None
        return answered

    def _question(self, definition: Any, label: Any) -> _Answered:
        question = lowered(definition)
        if not isinstance(question, dict) or not question.get("instructions"):
            raise BadRow("needs `type` and `instructions`")
        kind, criteria = folded(as_text(question.get("type"))), question.get("criteria")
        match kind, criteria:
            case "choice", list() | dict() if criteria:
                pairs = criteria.items() if isinstance(criteria, dict) else [(name, None) for name in criteria]
                criteria = {str(name): description for name, description in pairs}
                if len(criteria) < len(pairs):
                    raise BadRow("offers an option twice")
                target = target_of(label, len(criteria), "softmax", list(criteria), LabelForm.NAME)
            case "score", [_, *_]:
                target = target_of(label, len(criteria), "softmax")
            case "noul", None | dict():
                criteria = {str(key).lower(): description for key, description in (criteria or {}).items()}
                target = target_of(label, 2, "softmax", ("false", "true"))
            case "choice" | "score" | "noul", _:
                raise BadRow(f"lacks the `criteria` of a {kind} question, or has them in another form")
            case _:
                raise BadRow(f"has the type {question.get('type')!r}; the types are {', '.join(TYPES)}")
        order = None if self._as_thx01 else question.get("option_order")
        if order is not None:
            if not isinstance(order, list) or sorted(map(repr, order)) != sorted(map(repr, range(len(target)))):
                raise BadRow("has an `option_order` that does not list each option's index once")
            target = [target[at] for at in order]
        return question | {"type": kind, "criteria": criteria, "option_order": order}, target

    def _drawn(self, answered: _Answered, name: str) -> Iterator[_Answered]:
        """The question, or under --shuffle-options one subset of a choice for each bucket that it can fill."""
        question, target = answered
        if not self.settings.shuffle_options or question["type"] != "choice":
            yield answered
            return
        chooser, offered = random.Random(seed_for(self.settings.seed, name)), list(question["criteria"].items())
        options = [offered[at] for at in question["option_order"] or range(len(offered))]
        answers = [at for at, share in enumerate(target) if share > 0]
        others = [at for at, share in enumerate(target) if share == 0]
        fewest, most = (min(max(size, len(answers)), len(options)) for size in self.settings.shuffle_options)
        for largest in SIZES.values():
            if fewest <= (top := int(min(most, largest))):
                kept = answers + chooser.sample(others, chooser.randint(fewest, top) - len(answers))
                chooser.shuffle(kept)
                subset = {"criteria": dict(options[at] for at in kept), "option_order": None}
                yield question | subset, [target[at] for at in kept]
                fewest = top + 1


def _by_id(row: Row, column: str) -> Json:
    content = unpacked(row.need(column))
    if not isinstance(content, dict):
        raise BadRow(f"needs `{column}` as an object whose keys are the questions' ids")
    return {str(name): value for name, value in content.items() if value is not None}


def _shipped(config: Json) -> Calibration:
    """The config's temperatures, as the loaders apply them."""

    def applied(value: Any) -> float:
        number = None if isinstance(value, bool) else as_number(value)
        return (
            min(max(number, LOADER_BOUNDS[0]), LOADER_BOUNDS[1])
            if number is not None and math.isfinite(number)
            else 1.0
        )

    types, buckets = config.get("temperature"), config.get("temperature_by_options")
    return Calibration(
        temperature=1.0,
        types=dict(zip(TYPES, map(applied, types), strict=False)) if isinstance(types, list) else {},
        buckets={name: applied(value) for name, value in buckets.items()} if isinstance(buckets, dict) else {},
    )
