"""Naming a place in a model before the model is loaded."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Site:
    """A place in any model: a module by its name, or a part of a block by its role."""

    module: str | None = None
    """With `.input` at the end for what goes into it."""
    role: str = "resid_post"
    block: int = 0
