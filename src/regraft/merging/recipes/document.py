"""YAML as plain data that remembers its lines, within limits that no real recipe comes near."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from regraft import wording
from regraft.errors import RegraftError

_MOST_BYTES = 300_000
_MOST_VALUES = 200_000
_DEEPEST = 20


class Located(dict[Any, Any]):
    line = 0
    lines: dict[Any, int]
    repeated: list[tuple[Any, int]]
    """It has each key that a later one of the same name overrides, with that one's line."""


class _Loader(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.depth >= _DEEPEST:
            raise yaml.MarkedYAMLError(problem=f"it is nested over {_DEEPEST} deep", problem_mark=self.get_mark())
        self.depth += 1
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def located(self, node: yaml.MappingNode) -> Located:
        written = [(key.value, key.start_mark.line + 1) for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        mapping = Located(self.construct_mapping(node, deep=True))
        mapping.line = node.start_mark.line + 1
        mapping.lines = {self.construct_object(key): key.start_mark.line + 1 for key, _ in node.value}
        first: dict[str, int] = {}
        mapping.repeated = [(key, line) for at, (key, line) in enumerate(written) if first.setdefault(key, at) != at]
        return mapping


_Loader.add_constructor(yaml.SafeLoader.DEFAULT_MAPPING_TAG, _Loader.located)


class _Dumper(yaml.SafeDumper):
    def listed(self, items: list[Any]) -> yaml.Node:
        is_numbers = all(isinstance(item, int | float) for item in items)
        return self.represent_sequence(yaml.SafeLoader.DEFAULT_SEQUENCE_TAG, items, flow_style=is_numbers)


_Dumper.add_representer(list, _Dumper.listed)


def dump_documents(documents: Sequence[Any]) -> str:
    """No line is folded, so a path in it can be searched for."""
    return str(yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=_MOST_BYTES))


def line_of(data: object, key: object = None) -> str:
    """Say where a mapping or one of its keys stands, as the start of a sentence."""
    return f"line {data.lines.get(key, data.line)}: " if isinstance(data, Located) else ""


def parse_documents(text: str, label: str) -> list[Any]:
    """Read each document between lines of `---`, but for those that are empty."""
    try:
        loader, roots = _Loader(text), []
        while loader.check_node():
            roots.append(loader.get_node())
        if sum(_expanded_size(root, {}) for root in roots if root) > _MOST_VALUES:
            raise RegraftError(f"{label} holds over {_MOST_VALUES:,} values once its aliases are expanded.")
        return [document for document in map(loader.construct_document, roots) if document is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        cause = ", ".join(part for part in (error.context, error.problem) if part)
        raise RegraftError(f"{label} is not valid YAML at line {line}: {cause}.{hint}") from None
    except (yaml.YAMLError, ValueError, KeyError, AttributeError, IndexError, RecursionError) as error:
        # PyYAML lets through what its constructors raise, as for the date 2024-13-01.
        raise RegraftError(f"{label} is not valid YAML: {str(error).partition(chr(10))[0]}.") from None


def read_yaml_text(path: Path, label: str) -> str:
    if (nbytes := path.stat().st_size) > _MOST_BYTES:
        raise RegraftError(f"{label} is {wording.size(nbytes)}; a recipe may be {wording.size(_MOST_BYTES)} at most.")
    try:
        return (data := path.read_bytes()).decode(str(yaml.reader.Reader(data).encoding)).removeprefix("\ufeff")
    except yaml.reader.ReaderError:
        raise RegraftError(f"{label} is not UTF-8 text. Save it as UTF-8.") from None


def _expanded_size(node: yaml.Node, known: dict[int, int]) -> int:
    if id(node) not in known:
        known[id(node)] = _MOST_VALUES + 1  # What an alias inside its own anchor counts for.
        children = [] if isinstance(node, yaml.ScalarNode) else node.value
        parts = (part for child in children for part in (child if isinstance(child, tuple) else [child]))
        known[id(node)] = 1 + sum(_expanded_size(part, known) for part in parts)
    return known[id(node)]
