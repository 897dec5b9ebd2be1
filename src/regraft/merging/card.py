"""The model card of a merge."""

import re

import yaml

from regraft.merging.parents import Parents


def model_card(method: str, inputs: Parents, recipe: str, *, for_transformers: bool) -> bytes:
    models = [inputs.models[name] for name in inputs.merged]
    hub_ids = [own.location.hub_id for model in models for own in model.sources if own.location.hub_id]
    about = {"base_model": list(dict.fromkeys(hub_ids)), "library_name": "transformers" * for_transformers}
    about = {key: value for key, value in about.items() if value} | {"tags": ["merge", "regraft"]}
    fence = _fence(recipe, 3)
    lines = [
        f"---\n{yaml.safe_dump(about)}---\n",
        f"# A merge by {_code(method)}\n",
        "regraft made this model from:\n",
        *(f"- {_code(name)}{' (the base)' * (name == inputs.base)}" for name in inputs.merged),
        f"\n## Recipe\n\n{fence}yaml\n{recipe.rstrip()}\n{fence}\n",
        "`regraft.json` is its receipt: `regraft verify` checks the files against it, and `regraft merge` repeats the "
        "merge from it.\n",
    ]
    return "\n".join(lines).encode(errors="replace")


def _fence(content: str, least: int) -> str:
    """More backticks than the content has in a row, so that it stays text."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])


def _code(content: str) -> str:
    fence, line = _fence(content, 1), " ".join(content.splitlines())
    return f"{fence} {line} {fence}" if "`" in content else f"`{line}`"
