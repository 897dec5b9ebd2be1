"""Everything that a program can rely on, as one line for each fact.

`python tests/released.py > tests/frozen/surface.txt` records a release.
"""

import inspect
from typing import get_args

from pydantic import BaseModel
from typer.main import get_command

import regraft
from regraft.cli import app

_PLAIN = (bool, int, float, str, tuple, type(None))
_PROTOCOLS = ("__init__", "__call__", "__len__", "__getitem__")


def commands():
    """Every command of the command line, by the words that call it."""
    found = {}
    for name, command in get_command(app).commands.items():
        members = getattr(command, "commands", {"": command})
        found |= {f"{name} {word}".strip(): member for word, member in members.items()}
    return found


def surface():
    lines = []
    for name in regraft.__all__:
        item = getattr(regraft, name)
        lines.append(f"name {name}")
        if inspect.isfunction(item):
            lines += parameters_of(name, item)
        elif inspect.isclass(item):
            lines += _members(name, item)
    for name, command in commands().items():
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        for parameter in command.params:
            flags = [*parameter.opts, *parameter.secondary_opts]
            words = [f"#{arguments.index(parameter)}"] if parameter in arguments else flags
            form = "switch" if getattr(parameter, "is_flag", False) else "value"
            for word in words:
                lines.append(f"flag {name} {word} {form}")
                lines += [f"flag {name} {word} {'required' if parameter.required else 'optional'}"]
                lines += [f"flag {name} {word} repeats"] * (parameter.multiple or parameter.nargs == -1)
    return lines


def parameters_of(name, function):
    lines = []
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        about = f"argument {name} {parameter.name}"
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            lines.append(f"argument {name} {parameter.kind.description}")
            continue
        lines.append(f"{about} accepted")
        if parameter.kind is not parameter.KEYWORD_ONLY:
            lines.append(f"{about} at {place}")
        if parameter.default is parameter.empty:
            lines.append(f"{about} required")
        else:
            lines.append(f"{about} = {parameter.default!r}" if isinstance(parameter.default, _PLAIN) else f"{about} =")
    return lines


def _members(name, cls):
    lines = list(_keys(name, cls)) if issubclass(cls, BaseModel) else []
    for base in (base for base in cls.__mro__ if base.__module__.startswith("regraft")):
        for member in (*vars(base), *vars(base).get("__annotations__", ())):
            if member in _PROTOCOLS or not member.startswith(("_", "model_")):
                lines.append(f"name {name}.{member}")
                if inspect.isroutine(method := getattr(cls, member, None)) and inspect.isfunction(
                    getattr(method, "__func__", method)
                ):
                    lines += parameters_of(f"{name}.{member}", method)
    return lines


def _keys(path, annotation):
    """The keys of a result's JSON, however deep."""
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        for key, field in annotation.model_fields.items():
            yield f"key {path}.{key}"
            yield from _keys(f"{path}.{key}", field.annotation)
    for inner in get_args(annotation):
        yield from _keys(path, inner)


if __name__ == "__main__":
    print("\n".join(sorted(set(surface()))))
