"""Which of the user's files a module needs, and a hash of their code. Both come from reading its import statements."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any

import xxhash


def source_files(name: str, folder: str | None, within: str | None = None) -> dict[str, str]:
    """Return, by their paths within the folder, the module of `name` and those in the folder that it imports.

    `name` is `package.module`, with or without `:Class`. An import inside a function counts, as does a literal name
    that is given to `importlib.import_module`. No other file of the folder does, since it may hold a secret.
    `within` is a package that the search does not leave.
    """
    if not folder:
        return {}
    top = Path(folder)
    files: dict[str, str] = {}
    waiting = [name.partition(":")[0]]
    while waiting:
        parts = waiting.pop().split(".")
        if within not in (None, parts[0]):
            continue
        for path in (found for count in range(1, len(parts) + 1) for found in _paths_of(top.joinpath(*parts[:count]))):
            if (relative := path.relative_to(top)).as_posix() not in files:
                files[relative.as_posix()] = str(path)
                waiting += _imported_names(path, ".".join(relative.parts[:-1]))
    return files


def _paths_of(stem: Path) -> list[Path]:
    return [path for path in (stem / "__init__.py", stem.parent / f"{stem.name}.py") if path.is_file()][:1]


def _parsed(path: Path) -> ast.Module:
    """Parse a file. One that does not parse counts as empty here, since importing it reports the mistake."""
    with contextlib.suppress(SyntaxError, ValueError):
        return ast.parse(path.read_bytes())
    return ast.Module([], [])


def _imported_names(path: Path, package: str) -> Iterator[str]:
    """Yield every name that the file's imports could mean as a module."""
    nodes = list(ast.walk(_parsed(path)))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            base = "." * node.level + (node.module or "")
            names += [base, *(f"{base}{'.' * bool(node.module)}{alias.name}" for alias in node.names)]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names += [
                item.value for item in node.args[:1] if isinstance(item, ast.Constant) and isinstance(item.value, str)
            ]
        elif isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "__all__":  # for `from package import *`
            listed = (item.value for item in ast.walk(node.value) if isinstance(item, ast.Constant))
            names += [f".{item}" for item in listed if isinstance(item, str) and path.name == "__init__.py"]
    for name in names:
        with contextlib.suppress(ImportError):  # a relative import above the top
            absolute = importlib.util.resolve_name(name, package)
            yield from [absolute] if all(part.isidentifier() for part in absolute.split(".")) else []


def code_digest(name: str, folder: str | None, found: Any = None) -> str:
    """Hash the code of the imported module or class `name`, without its comments, docstrings and layout.

    `found` is the class. If a script or a notebook defines it, only the class and what it refers to there count.
    """
    module = name.partition(":")[0]
    if module == "__main__":
        return xxhash.xxh3_64_hexdigest(repr(list(_definitions(found, set()))).encode())
    files = source_files(module, folder) or _installed_files(module)
    texts = [(relative, _normalised(_parsed(Path(path)))) for relative, path in sorted(files.items())]
    return xxhash.xxh3_64_hexdigest(repr(texts).encode())


def _installed_files(module: str) -> dict[str, str]:
    """Return the files that an installed module imports from its own package."""
    if not (file := getattr(sys.modules.get(module), "__file__", None)):
        return {}
    depth = module.count(".") + (Path(file).name == "__init__.py")
    top = module.partition(".")[0]
    folder = Path(file).parents[depth]
    if not depth:  # its neighbours may be all of site-packages
        return {Path(file).name: file}
    return source_files(module, str(folder), within=top)


def _normalised(tree: ast.AST) -> str:
    """Return the tree's source without its docstrings, comments and layout."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body = node.body[1:]
    return ast.unparse(tree)


def _definitions(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yield the code of a class or a function of `__main__`, and the constants and definitions that it names."""
    value = getattr(value, "__func__", getattr(value, "fget", value))
    if isinstance(value, bool | int | float | str | None):
        yield value
    elif isinstance(value, tuple):
        yield from (part for item in value for part in _definitions(item, seen))
    elif getattr(value, "__module__", None) == "__main__" and id(value) not in seen:
        seen.add(id(value))
        if inspect.isclass(value):
            members = (part for key, part in vars(value).items() if not key.startswith("__") or callable(part))
            yield from _definitions((*members, *value.__bases__), seen)
        elif inspect.isfunction(value):
            yield from _definitions(
                (value.__defaults__, *_parts_of(value.__code__, value.__doc__, value.__globals__)), seen
            )


def _parts_of(code: CodeType, docstring: str | None, names: dict[str, Any]) -> Iterator[Any]:
    """Yield a function's instructions, its constants, and the functions, classes and CONSTANTS that it names.

    Any other global may be a variable of the user's script, which differs at each start.
    """
    yield from (code.co_code.hex(), *code.co_names)
    yield from (names[name] for name in code.co_names if name in names and (name.isupper() or callable(names[name])))
    for constant in code.co_consts:
        yield from (
            _parts_of(constant, None, names) if isinstance(constant, CodeType) else [constant] * (constant != docstring)
        )
