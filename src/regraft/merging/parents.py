"""Opening the models that a recipe names."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from regraft.checkpoint.checkpoint import Checkpoint
from regraft.checkpoint.locations import split_stack
from regraft.inputs import Model, open_adapter, open_models
from regraft.merging.recipes.recipe import Recipe
from regraft.workspace import Workspace


@dataclass(frozen=True)
class Parents:
    models: Mapping[str, Model]
    merged: tuple[str, ...]
    """These give weights. Any other gives only files or tokens."""
    base: str | None
    files_from: str | None

    def add_to(self, work: Workspace) -> None:
        """Make them the command's inputs."""
        for name, model in self.models.items():
            role = "base" if name == self.base else "model" if name in self.merged else "files"
            work.add_model(role, model, fingerprinted=False, is_accounted=name in self.merged)


def open_parents(
    work: Workspace,
    recipe: Recipe,
    stages: Mapping[str, Checkpoint],
    *,
    files_from: str | None,
    dtype: str | None,
    summary: str,
) -> Parents:
    names = list(dict.fromkeys([*recipe.models, *filter(None, [files_from])]))
    in_fp32 = (recipe.dtype or dtype or recipe.out_dtype) == "float32"
    stored = [name for name in names if split_stack(name)[0] not in stages]
    opened = iter(open_models(summary, *stored, any_base=work.any_base, in_fp32=in_fp32, work=work))
    models = {}
    for name in names:
        first, *adapters = split_stack(name)
        if (stage := stages.get(first)) is None:
            models[name] = next(opened)
            continue
        models[name] = Model(name, stage, tuple(map(open_adapter, adapters)), work.any_base, is_merge=True)
    for name, class_name in recipe.architectures.items():
        base = models[name].base
        models[name] = replace(models[name], base=base.with_config(base.config | {"architectures": [class_name]}))
    return Parents(models, tuple(recipe.merged), recipe.base or recipe.slices[0].base, files_from)
