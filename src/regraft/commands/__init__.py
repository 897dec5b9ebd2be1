"""The public functions. Each declares its options, for the command line too, and imports its operation when called."""

from typing import TYPE_CHECKING

from regraft.options import MODEL_READERS, RECIPE_SUFFIXES

if TYPE_CHECKING:
    from regraft.checkpoint.checkpoint import Checkpoint
    from regraft.workspace import Workspace


def _read_recipe(work: "Workspace", argument: str) -> "Checkpoint":
    from regraft.merging.merger import read_recipe

    return read_recipe(work, argument)


MODEL_READERS.update(dict.fromkeys(RECIPE_SUFFIXES, _read_recipe))
