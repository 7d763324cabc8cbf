"""What several test files need lives in `tests/support/`, so that a test file can be changed or deleted alone."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imported_names(path):
    """Return the full dotted name of everything that the file imports, at any depth."""
    package = path.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) - node.level + 1] if node.level else ()
            yield from (".".join(filter(None, (*parents, node.module, alias.name))) for alias in node.names)


def test_nothing_is_imported_from_tests_but_from_its_support_folder():
    found = [
        (str(path.relative_to(ROOT)), name)
        for folder in ("tests", "benchmarks")
        for path in (ROOT / folder).rglob("*.py")
        for name in imported_names(path)
        if name.split(".")[0] == "tests"
    ]
    assert found
    assert [(path, name) for path, name in found if name.split(".")[:2] != ["tests", "support"]] == []
