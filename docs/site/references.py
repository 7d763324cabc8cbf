"""Write the manual's references of the commands and of the recipe's keys from the source: `make references`.

The pages are kept in the repository, so that they can be read there. A test fails while one is out of date.
"""

from __future__ import annotations

import ast
import inspect
import itertools
import json
import re
import typing
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer
from pydantic.fields import FieldInfo

from packtrain.cli.main import app
from packtrain.recipe.recipe import Recipe
from packtrain.recipe.sections import Section

DOCS = Path(__file__).resolve().parents[1]
MARKER = "<!-- `make references` writes the rest of this page from the source. -->\n"
_DECIDES = " It decides the result."
_KEYS_HEADER = "| key | default | meaning |\n|---|---|---|"


def command_reference() -> str:
    """Return a Markdown section for each command, with its usage and its parameters."""
    return "\n".join(_command_sections(typer.main.get_command(app), "packtrain"))


def _command_sections(command: Any, name: str) -> Iterator[str]:
    if hasattr(command, "commands"):
        for word, subcommand in sorted(command.commands.items()):
            yield from _command_sections(subcommand, f"{name} {word}")
        return
    context = command.context_class(command, info_name=name)
    yield f"## {name.removeprefix('packtrain ')}\n\n{command.help}\n"
    yield f"```text\n{name} {' '.join(command.collect_usage_pieces(context))}\n```\n"
    yield "| argument or option | meaning |\n|---|---|"
    for usage, meaning in filter(None, (parameter.get_help_record(context) for parameter in command.params)):
        escaped = re.sub(r"([|\[\]*])", r"\\\1", meaning).replace("<", "&lt;")
        yield f"| `{usage.replace('|', '/')}` | {escaped} |"
    yield ""


def key_reference() -> str:
    """Return a Markdown table of the recipe's top-level keys, and then one for each of its sections."""
    sections = {name: section for name, field in Recipe.model_fields.items() if (section := _section_of(field))}
    plain = [name for name in Recipe.model_fields if name not in sections]
    lines = ["## Top-level keys\n", _KEYS_HEADER, *_key_rows(Recipe, "", plain), ""]
    for name, section in sections.items():
        rows = _key_rows(section, f"{name}.", list(section.model_fields))
        lines += [f"## {name}\n\n{inspect.getdoc(section)}\n", _KEYS_HEADER, *rows, ""]
    return "\n".join(lines)


def _section_of(field: FieldInfo) -> type[Section] | None:
    """Return the section that the field holds, perhaps optionally. A list of sections counts as a plain key."""
    annotation = field.annotation
    kinds = () if typing.get_origin(annotation) is tuple else (annotation, *typing.get_args(annotation))
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)), None)


def _key_rows(section: type[Section], prefix: str, names: list[str]) -> Iterator[str]:
    docstrings = _field_docstrings(section)
    for name in names:
        field, meaning = section.model_fields[name], docstrings[name]
        mark = r" \*" if meaning.endswith(_DECIDES) else ""
        meaning = meaning.removesuffix(_DECIDES) + _choices(field.annotation)
        yield f"| `{prefix}{field.alias or name}`{mark} | {_default(field)} | {meaning} |"


def _field_docstrings(section: type[Section]) -> dict[str, str]:
    """Return the string that follows each field in the class's source, which Python itself does not keep."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    docstrings = {}
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                docstrings[name] = " ".join(text.split())
    return docstrings


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    if value in (None, (), {}):
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _choices(annotation: Any) -> str:
    """Return a sentence that lists a key's values, if they are a fixed set."""
    kinds = [kind for kind in typing.get_args(annotation) if kind is not type(None)]
    if typing.get_origin(annotation) is not typing.Literal:
        return _choices(kinds[0]) if len(kinds) == 1 else ""
    *others, last = (f"`{value}`" for value in kinds)
    return f" The values are {', '.join(others)} and {last}."


def pages() -> dict[Path, str]:
    """Return what each generated page should hold: its own introduction, and then the reference."""
    references = {DOCS / "commands.md": command_reference(), DOCS / "recipe-keys.md": key_reference()}
    return {page: f"{page.read_text().partition(MARKER)[0]}{MARKER}\n{text}" for page, text in references.items()}


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text)
