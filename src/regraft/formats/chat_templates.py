"""Chat templates, compiled as transformers compiles them but without importing it."""

import json
import re
from functools import cache
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

_TRAINING_TAGS = re.compile(r"(\{%[-+]?\s*)(end)?generation(?=\s*[-+]?%\})")


def as_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@cache
def compiled(source: str) -> jinja2.Template:
    def refuse(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"], environment.globals["raise_exception"] = as_json, refuse
    return environment.from_string(_TRAINING_TAGS.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true"), source))
