"""Taking a model's fingerprint."""

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.engine.digests import table_of
from regraft.engine.runner import Runner
from regraft.formats.fingerprint import Fingerprint
from regraft.models.classes import Classes
from regraft.models.view import ModelView, own_view


def fingerprint(runner: Runner, view: ModelView) -> Fingerprint:
    """It covers what the class loads. Stale masks and other keys that loading skips are no part of the model."""
    return table_of(runner, view.as_saved())


def identify(runner: Runner, classes: Classes, checkpoint: Checkpoint) -> str | None:
    """A stored model's fingerprint, for a receipt. One with adapters applied goes by the digests of its parts."""
    if len(checkpoint.sources) > 1:
        return None
    return fingerprint(runner, own_view(runner, classes, checkpoint)).id
