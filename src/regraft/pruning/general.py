"""Text that no choice sees, which shows what pruning for one kind of text costs the others."""

from functools import cached_property
from importlib.resources import files
from typing import Self

from regraft.data.text import Text
from regraft.fitting.teachers import Teacher
from regraft.fitting.text import Split
from regraft.models.running.model import RunningModel
from regraft.options import DEFAULT_TOKENS
from regraft.pruning.results import GENERAL
from regraft.workspace import Workspace


class GeneralTeacher(Teacher):
    """A model on built-in passages of many subjects and languages, all of which are held out."""

    @classmethod
    def of(cls, work: Workspace, model: RunningModel) -> Self:
        passages = files("regraft.pruning").joinpath("general.txt").read_text(encoding="utf-8").split("\n\n")
        text = Text(GENERAL, None, rows=[{"text": passage.strip()} for passage in passages])
        return cls(work, model, text, DEFAULT_TOKENS, importance=0)

    @cached_property
    def split(self) -> Split:
        assert self.text
        return Split([], [], self.model.examples(list(self.text.documents())))
