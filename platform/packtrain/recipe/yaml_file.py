"""YAML as people write it, within limits, remembering each key's line."""

from __future__ import annotations

import re
from typing import Any

import yaml

from packtrain.errors import InputError
from packtrain.storage.location import Location
from packtrain.text.encoding import MARK_ERRORS, detect_encoding, first_undecoded

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with aliases written out

KeyPath = tuple[str | int, ...]
_NUMBER = re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}


class _Composer(yaml.BaseLoader):
    """Stops at the depth limit, well before Python's stack does."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(problem=f"nesting is deeper than {MAX_DEPTH}", problem_mark=self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


def read(path: Location, name: str) -> str:
    try:
        with open(path.path, "rb") if path.is_local else path.open() as file:
            return decode(file.read(MAX_BYTES + 1), name)
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror or error}") from None


def decode(data: bytes, name: str) -> str:
    if len(data) > MAX_BYTES:
        raise InputError(f"{name} is larger than {MAX_BYTES >> 20} MiB, the limit for a recipe; is it the right file?")
    text = data.decode(detect_encoding(data), MARK_ERRORS).rstrip("\x1a")
    if (index := first_undecoded(text)) is not None:
        raise InputError(f"{name}, line {text.count(chr(10), 0, index) + 1}: this is not UTF-8; save the file as UTF-8")
    return text


def parse(text: str, name: str) -> tuple[Any, dict[KeyPath, int]]:
    """The document, with keys in lower case, and the line of each key."""
    # YAML forbids a tab between tokens, but one at a line's end or before a comment is invisible and harmless.
    text = re.sub(r"(?m)(?<![ \t])[ \t]*\t[ \t]*(?=\r?$)", "", text)
    # Text pasted from a web page has no-break spaces where YAML wants plain ones.
    text = re.sub(r"(?m)(^|(?<=[:,-]))[ \xa0]+", lambda found: " " * len(found[0]), text)
    try:
        documents = [node for node in yaml.compose_all(text, Loader=_Composer) if node.value != ""]
    except yaml.MarkedYAMLError as error:
        line = (error.problem_mark.line if error.problem_mark else 0) + 1
        problem = "a tab is not allowed here; use spaces" if "'\\t'" in str(error.problem) else error.problem
        raise InputError(f"{name}, line {line}: not valid YAML: {problem}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{name}: not valid YAML: {str(error).splitlines()[0]}") from None
    if len(documents) > 1:
        raise InputError(f"{name}, line {documents[1].start_mark.line + 1}: a second YAML document; keep one")
    builder = _Builder(name)
    return builder.build(documents[0], ()) if documents else None, builder.lines


class _Builder:
    def __init__(self, name: str) -> None:
        self.name = name
        self.values = 0
        self.lines: dict[KeyPath, int] = {}

    def fail(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self.name}, line {node.start_mark.line + 1}: {problem}")

    def build(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        self.values += 1
        if self.values > MAX_VALUES or depth > MAX_DEPTH:
            raise self.fail(node, f"aliases expand past {MAX_VALUES:,} values or {MAX_DEPTH} levels; write them out")
        self.lines.setdefault(path, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _plain(node.value)
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self.fail(key_node, "a key must be a word; put quotes around a value that starts with { or [")
            key = key_node.value.strip().lower()
            if key == "<<":
                for base in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                    if not isinstance(base, yaml.MappingNode):
                        raise self.fail(base, "<< takes a mapping")
                    merged = self.build(base, path, depth + 1) | merged
                continue
            if key in own:
                raise self.fail(key_node, f"the key {key} is repeated from line {self.lines[(*path, key)]}; keep one")
            self.lines[(*path, key)] = key_node.start_mark.line + 1
            own[key] = self.build(value_node, (*path, key), depth + 1)
        return merged | own


def _plain(text: str) -> Any:
    """Unlike in YAML 1.1, 3e-4 is a number, while no, 007 and 2024-01-02 stay text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if len(text) > 64 or not _NUMBER.fullmatch(text) or re.match(r"[-+]?0\d", text):
        return text
    number = text.replace("_", "")
    return int(number) if number.lstrip("+-").isdigit() else float(number)


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if _plain(data) is data else "'")


_Dumper.add_representer(str, _Dumper.represent_str)


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
