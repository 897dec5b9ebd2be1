"""A laya or thx01 decision model, whose temperatures are in its config, and the rows that laya's trainer reads."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from regraft import wording
from regraft.calibration import temperatures
from regraft.calibration.arguments import ANSWER_COLUMNS
from regraft.calibration.labels import LabelForm, shares_by_name, target_of
from regraft.calibration.task import Question, Saved, Task, Unencodable, require_known, text_in
from regraft.calibration.temperatures import Calibration
from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.decision import (
    CONFIG,
    LOADER_BOUNDS,
    SIZES,
    answers_as_thx01,
    shipped_temperatures,
    with_settled_tokenizer,
)
from regraft.data.questions import TYPES, by_question_id, parse_question
from regraft.data.tables import (
    BadRow,
    Row,
    as_number,
    as_numbers,
    as_text,
    converted,
    is_blank,
    lowered,
)
from regraft.engine.job import seed_for
from regraft.errors import RegraftError
from regraft.formats.jsonfiles import Json, dump_json
from regraft.models.running.decision import DecisionModel, import_laya, load_decision

_OF_THE_OLD_FIT = {"abstention_thresholds", "laya_train_calibration"}
_TOURNAMENT, _FEWEST_DRAWN = 24, 5
_PLAIN_INSTRUCTIONS = "Classify the input into the correct category."
"""What laya's trainer asks by default about a table of texts and labels."""
_Answered = tuple[Json, list[float]]


class Decisions(Task[DecisionModel]):
    kind = "decision"

    def read(self, checkpoint: Checkpoint) -> list[Question]:
        import_laya(checkpoint.label)
        self._narrow_options()
        config = checkpoint.json(CONFIG)
        types, buckets = shipped_temperatures(config)
        self.earlier = Calibration(temperature=1.0, types=types, buckets=buckets)
        self._as_thx01 = self.options.rule == "thx01" or answers_as_thx01(config)
        self._most_options = (config.get("tournament_above", _TOURNAMENT) or math.inf) if self._as_thx01 else math.inf
        self._unanswered, self.rows = 0, self._as_questions(self.rows)
        questions = [
            Question(at, (self.rows[at].fields["state"], asked, len(target)), target, asked["type"])
            for at, answered in enumerate(converted(self.rows, self._answered))
            for name, one in answered.items()
            for asked, target in self._drawn(one, f"{at}:{name}")
        ]
        if not questions:
            raise RegraftError("No row has a question with a `gold` or `expected` answer.")
        if self._unanswered:
            self.work.notes.append(f"Left out {wording.count(self._unanswered, 'question')} with no gold answer.")
        return questions

    def load(self, checkpoint: Checkpoint) -> DecisionModel:
        return load_decision(self.work.runner, checkpoint)

    def encode(self, content: tuple[Any, Json, int]) -> tuple[Json, bool]:
        state, question, options = content
        if options < 2:
            raise Unencodable("one option")
        if question["type"] == "choice" and options > self._most_options:
            raise Unencodable("more right answers than thx01 reads in one round")
        try:
            item, is_cut = self.model.encode(state, question, as_thx01=self._as_thx01)
        except (TypeError, ValueError) as error:
            raise Unencodable(f"content that laya refuses: {error}") from None
        if len(item["markers"]) < options:
            raise Unencodable("more options than fit in max_len")
        require_known(item["ids"], self.model)
        return item, is_cut

    def logits(self, inputs: list[Json], title: str) -> list[list[float]]:
        return self.model.logits(inputs, title)

    def save(self, checkpoint: Checkpoint, calibration: Calibration) -> Saved:
        is_thx01 = self.options.rule == "thx01"
        fallback = 1.0 if is_thx01 else calibration.temperature
        types = {name: calibration.types.get(name, fallback) for name in TYPES}
        asked = {question.type for question in self.questions}
        if absent := [name for name in TYPES if name not in asked]:
            self.work.warnings.append(
                f"The data has no {' or '.join(absent)} questions, so they get T = {fallback:.3g}."
            )
        # Both are replaced whole, because an old bucket would override a new value for its type.
        fitted = {"temperature": list(types.values()), "temperature_by_options": calibration.buckets}
        files = dict(checkpoint.files) if is_thx01 else with_settled_tokenizer(checkpoint)
        if files != checkpoint.files:
            self.work.notes.append(
                "Saved the tokenizer's config as laya rewrites it, so that loading leaves it unchanged."
            )
        if files.pop(temperatures.FILE, None):
            self.work.notes.append(f"Left out {temperatures.FILE}, which holds the old temperatures.")
        config = checkpoint.json(CONFIG) | fitted
        training = config.get("training")
        if isinstance(training, dict) and (stale := sorted(_OF_THE_OLD_FIT & training.keys())):
            config["training"] = {key: value for key, value in training.items() if key not in stale}
            self.work.notes.append(
                f"Left {wording.listing(stale)} out of the config, as true only of the old temperatures."
            )
        files[CONFIG] = dump_json(config)
        return Saved(replace(checkpoint, files=files), calibration.model_copy(update={"types": types}))

    def _narrow_options(self) -> None:
        fit_options = self.options
        if fit_options.by or fit_options.link == "sigmoid":
            raise RegraftError(
                "A decision model's loader takes a softmax for each question type and option count, so "
                f"{'--by' if fit_options.by else '--link sigmoid'} cannot be used."
            )
        low, high = (
            max(fit_options.min_temperature, LOADER_BOUNDS[0]),
            min(fit_options.max_temperature, LOADER_BOUNDS[1]),
        )
        if low >= high:
            raise RegraftError("A decision model's loader takes temperatures from 0.5 to 5. Give bounds within those.")
        self.options = replace(fit_options, min_temperature=low, max_temperature=high)

    def _as_questions(self, rows: list[Row]) -> list[Row]:
        """A row with only a text and a label asks one choice among all the labels, as in laya's trainer."""
        text, label = self.options.text_column, self.options.label_column
        plain = [at for at, row in enumerate(rows) if "questions" not in row.fields and label in row.fields]
        if not plain:
            return rows
        rows, states = list(rows), converted([rows[at] for at in plain], lambda row: text_in(row, text))
        answers = [None if is_blank(cell := rows[at].fields[label]) else as_text(cell) for at in plain]
        labels = [answer for answer in dict.fromkeys(answers) if answer]
        question = {"type": "choice", "instructions": _PLAIN_INSTRUCTIONS, "criteria": labels}
        for at, state, answer in zip(plain, list(states), answers, strict=True):
            rows[at] = rows[at]._replace(
                fields={"state": state, "questions": {label: question}, "gold": {label: answer}}
            )
        self.work.notes.append(
            f"Asked {_PLAIN_INSTRUCTIONS!r} with the options {wording.listing(labels)}, as laya's trainer does by "
            "default. If the model is asked otherwise, give rows with `state`, `questions` and `gold`."
        )
        return rows

    def _answered(self, row: Row) -> dict[str, _Answered]:
        if row.need("state") is None:
            raise BadRow("has no state")
        questions = by_question_id(row, "questions")
        gold: Json = {}
        for column in [column for column in ANSWER_COLUMNS if column in row.fields] or ANSWER_COLUMNS[:1]:
            if not is_blank(row.need(column)):
                gold = by_question_id(row, column) | gold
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
        question = parse_question(definition)
        kind, criteria = question["type"], question["criteria"]
        names = {"choice": criteria, "score": (), "noul": ("false", "true")}[kind]
        target = _target(kind, label, len(names or criteria), list(names))
        order = None if self._as_thx01 else question.get("option_order")
        if order is not None:
            if not isinstance(order, list) or sorted(map(repr, order)) != sorted(map(repr, range(len(target)))):
                raise BadRow("has an `option_order` that does not list each option's index once")
            target = [target[at] for at in order]
        return question | {"option_order": order}, target

    def _drawn(self, answered: _Answered, name: str) -> Iterator[_Answered]:
        """The question, or under --shuffle-options one subset of a choice for each bucket that it can fill."""
        question, target = answered
        sizes: tuple[int, ...] | None = self.options.shuffle_options
        if question["type"] == "choice" and len(target) > self._most_options:
            sizes = tuple(int(min(size, self._most_options)) for size in sizes or (_FEWEST_DRAWN, len(target)))
            self.work.notes.append(
                f"thx01 answers a choice of over {self._most_options} options in smaller rounds, so such choices were "
                "asked as subsets that keep the answer."
            )
        if not sizes or question["type"] != "choice":
            yield answered
            return
        chooser, offered = random.Random(seed_for(self.options.seed, name)), list(question["criteria"].items())
        options = [offered[at] for at in question["option_order"] or range(len(offered))]
        answers = [at for at, share in enumerate(target) if share > 0]
        others = [at for at, share in enumerate(target) if share == 0]
        fewest, most = (min(max(size, len(answers)), len(options)) for size in sizes)
        for largest in SIZES.values():
            if fewest <= (top := int(min(most, largest))):
                kept = answers + chooser.sample(others, chooser.randint(fewest, top) - len(answers))
                chooser.shuffle(kept)
                subset = {"criteria": dict(options[at] for at in kept), "option_order": None}
                yield question | subset, [target[at] for at in kept]
                fewest = top + 1


def _target(kind: str, label: Any, options: int, names: Sequence[str] = ()) -> list[float]:
    """Any label that a classifier takes, and the two further forms of laya's trainer."""
    if isinstance(label, dict) and isinstance(probabilities := lowered(label).get("probabilities"), dict):
        weights = as_numbers(shares_by_name(probabilities, options, names, absent=0.5 if kind == "noul" else 0.0))
        if weights is None or not all(0 <= weight < math.inf for weight in weights):
            raise BadRow("has `probabilities` that are not all numbers from 0 up")
        return [weight / total for weight in weights] if (total := sum(weights)) else [1 / options] * options
    level = as_number(label) if kind == "score" and not isinstance(label, bool) else None
    if level is not None and 0 < level < options - 1:  # A score between two levels is shared between them.
        return [max(1 - abs(level - at), 0.0) for at in range(options)]
    return target_of(label, options, "softmax", names, LabelForm.NAME if kind == "choice" else LabelForm.EITHER)
