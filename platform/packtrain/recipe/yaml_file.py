"""YAML as people write it, within limits, remembering each key's line."""

from __future__ import annotations

import contextlib
import math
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
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False, ".inf": math.inf, "-.inf": -math.inf}
# The keys inside these mappings belong to the user's class or to Transformers, so their spelling is kept.
_FREE_FORM = re.compile(r"(phases\.\d+\.set\.)?(objective\.options|optim\.options|model\.config)(\..*)?", re.S)
_STORED_LIMIT = 64  # A run's recipe.yaml spells out every default, so it may be this many times a file's limits.


class _Composer(yaml.BaseLoader):
    """A YAML composer that stops at the depth limit, well before Python's stack does."""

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


def decode(data: bytes, name: str, most_bytes: int = MAX_BYTES) -> str:
    if len(data) > most_bytes:
        raise InputError(f"{name} is larger than {most_bytes >> 20} MiB, the limit for a recipe; is it the right file?")
    text = data.decode(detect_encoding(data), MARK_ERRORS).rstrip("\x1a")
    if (index := first_undecoded(text)) is not None:
        raise InputError(f"{name}, line {text.count(chr(10), 0, index) + 1}: this is not UTF-8; save the file as UTF-8")
    return text


def spelling_of_key(key: str, parent: KeyPath) -> str:
    """Return the key in lower case, unless it lies inside `objective.options`, `optim.options` or `model.config`."""
    return key if _FREE_FORM.fullmatch(".".join(map(str, parent))) else key.strip().lower()


def parse(text: str, name: str, parent: KeyPath = ()) -> tuple[Any, dict[KeyPath, int]]:
    """Return a document that a person wrote, and the line of each key. `parent` is its place in a recipe."""
    # YAML forbids a tab between tokens, but one at a line's end or before a comment is invisible and harmless.
    text = re.sub(r"(?m)(?<![ \t])[ \t]*\t[ \t]*(?=\r?$)", "", text)
    return _parse(_with_plain_spaces(text) if "\xa0" in text else text, name, parent, MAX_VALUES)


def parse_stored(data: bytes, name: str) -> tuple[Any, dict[KeyPath, int]]:
    """Return a document that `dump` wrote, and the line of each key. Nothing in it is repaired."""
    return _parse(decode(data, name, _STORED_LIMIT * MAX_BYTES), name, (), _STORED_LIMIT * MAX_VALUES)


def _with_plain_spaces(text: str) -> str:
    """Replace the no-break spaces that text pasted from a web page has where YAML wants plain ones.

    Those inside a value stay.
    """

    def plain(found: re.Match[str]) -> str:
        return " " * len(found[0])

    text = re.sub(r"(?m)^[ \xa0]+", plain, text)
    repaired = list(re.sub(r"(?<=[:,-])[ \xa0]+", plain, text))
    with contextlib.suppress(yaml.YAMLError):  # then the spaces were inside a value, or parsing will name the mistake
        for token in yaml.scan("".join(repaired), Loader=yaml.BaseLoader):
            if isinstance(token, yaml.ScalarToken):
                value = slice(token.start_mark.index, token.end_mark.index)
                repaired[value] = text[value]
        return "".join(repaired)
    return text


def _parse(text: str, name: str, parent: KeyPath, most_values: int) -> tuple[Any, dict[KeyPath, int]]:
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
    builder = _Builder(name, most_values)
    return builder.build(documents[0], parent) if documents else None, builder.lines


class _Builder:
    def __init__(self, name: str, most_values: int) -> None:
        self.name = name
        self.most_values = most_values
        self.values = 0
        self.lines: dict[KeyPath, int] = {}

    def fail(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self.name}, line {node.start_mark.line + 1}: {problem}")

    def build(self, node: yaml.Node, path: KeyPath, depth: int = 0) -> Any:
        self.values += 1
        if self.values > self.most_values or depth > MAX_DEPTH:
            limits = f"{self.most_values:,} values or {MAX_DEPTH} levels"
            raise self.fail(node, f"aliases expand past {limits}; write them out")
        self.lines.setdefault(path, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.build(item, (*path, index), depth + 1) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _plain(node.value)
        merged: dict[str, Any] = {}
        explicit: dict[str, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self.fail(key_node, "a key must be a word; put quotes around a value that starts with { or [")
            key = spelling_of_key(key_node.value, path)
            if key == "<<" and not key_node.style:
                for base in value_node.value if isinstance(value_node, yaml.SequenceNode) else [value_node]:
                    if not isinstance(base, yaml.MappingNode):
                        raise self.fail(base, "<< takes a mapping")
                    merged = self.build(base, path, depth + 1) | merged
                continue
            if key in explicit:
                raise self.fail(key_node, f"the key {key} is repeated from line {self.lines[(*path, key)]}; keep one")
            self.lines[(*path, key)] = key_node.start_mark.line + 1
            explicit[key] = self.build(value_node, (*path, key), depth + 1)
        return merged | explicit


def _plain(text: str) -> Any:
    """Convert an unquoted scalar. Unlike in YAML 1.1, 3e-4 is a number, while no, 007 and 2024-01-02 stay text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if len(text) > 64 or not _NUMBER.fullmatch(text) or re.match(r"[-+]?0\d", text):
        return text
    number = text.replace("_", "")
    return int(number) if number.lstrip("+-").isdigit() else float(number)


class _Dumper(yaml.SafeDumper):
    def represent_str(self, data: str) -> yaml.ScalarNode:
        style = '"' if not data.isprintable() else None if _plain(data) is data else "'"
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=style)


_Dumper.add_representer(str, _Dumper.represent_str)


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)
