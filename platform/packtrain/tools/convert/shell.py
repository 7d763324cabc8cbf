"""The words of a shell script's commands, with its variables filled in. Nothing is ever run."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from packtrain.errors import InputError

UNKNOWN = "\0"  # on both sides of the name of a variable that has no value
_LONGEST = 1 << 20
# Published scripts have placeholders like `<path to the data>`, in which the parser would see two redirections. So it
# is shown their characters moved into a private plane of Unicode.
_PLACEHOLDER = re.compile(r"(?<!<)<[^<>\n$\"']*>")
_HIDE = {code: 0xF0000 + code for code in range(128)}
_SHOW = {hidden: code for code, hidden in _HIDE.items()}
_CONDITIONAL = ("if_statement", "case_statement", "for_statement", "c_style_for_statement", "while_statement")
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}  # fmt: skip


@dataclass
class Script:
    name: str
    variables: dict[str, str] = field(default_factory=dict)
    commands: list[list[str]] = field(default_factory=list)
    conditional: dict[str, int] = field(default_factory=dict)  # variables that a branch or a loop sets, with the line
    invalid_lines: list[int] = field(default_factory=list)  # where a stretch begins that the parser cannot read

    def read(self, text: str) -> Script:
        try:
            self._read(text, is_conditional=False)
        except RecursionError:
            raise InputError(f"{self.name} nests its commands too deeply to be read; give only its launch") from None
        return self

    def _read(self, text: str, is_conditional: bool) -> None:
        source = _PLACEHOLDER.sub(lambda found: found[0].translate(_HIDE), text).encode()
        root = Parser(Language(tree_sitter_bash.language())).parse(source).root_node
        for error in _errors(root):
            if error.type == '"' or any(_text(each).startswith(("'", '"')) for each in _loose_ends(error)):
                raise InputError(f"{self.name}, line {_line(error)}: a quote is never closed; close it")
            self.invalid_lines.append(_line(error))
        self._follow(root, is_conditional)

    def _follow(self, node: Node, is_conditional: bool) -> None:
        """Go through every statement once, whichever branch it is in, and collect the variables and commands."""
        if node.type == "variable_assignment":
            return self._assign(node, is_conditional)
        if node.type == "heredoc_body" and _is_a_script(node):
            return self._read("\n" * node.start_point.row + _text(node), is_conditional)
        if node.type != "command":
            for child in node.named_children:
                self._follow(child, is_conditional or node.type in _CONDITIONAL)
            return
        words = []
        for child in node.named_children:
            if child.type == "variable_assignment":
                self._assign(child, is_conditional)
            else:
                words += self._value(child).split()
        self.commands.append(words)

    def _assign(self, node: Node, is_conditional: bool) -> None:
        target, sign, *values = node.children
        name = _text(target)
        earlier = self.variables.get(name, "") if sign.type == "+=" else ""
        self.variables[name] = earlier + "".join(map(self._value, values))
        if len(self.variables[name]) > _LONGEST:
            raise InputError(f"{self.name}, line {_line(node)}: {name} grows past {_LONGEST:,} characters; shorten it")
        if is_conditional:
            self.conditional[name] = _line(node)
        else:
            self.conditional.pop(name, None)

    def _value(self, node: Node) -> str:
        match node.type:
            case "comment":
                return ""
            case "raw_string":
                return _text(node)[1:-1]
            case "string":
                return self._with_expansions(node)[1:-1]
            case "array":
                return " " + " ".join(map(self._value, node.named_children))
            case "simple_expansion" | "expansion":
                return self._variable(node)
            case "arithmetic_expansion":
                return self._calculated(self._with_expansions(node).removeprefix("$(").removesuffix(")"))
            case "command_substitution" | "process_substitution":
                return _unknown(_text(node))
        return self._with_expansions(node)

    def _with_expansions(self, node: Node) -> str:
        """Return a node's text without the backslashes, and with each of its parts replaced by that part's value."""
        source = node.text or b""
        pieces = []
        position = 0
        for child in node.named_children:
            pieces += [_unescaped(source[position : child.start_byte - node.start_byte]), self._value(child)]
            position = child.end_byte - node.start_byte
        return "".join([*pieces, _unescaped(source[position:])])

    def _variable(self, node: Node) -> str:
        """Expand `$NAME`, `${NAME}`, `${NAME[@]}` or `${NAME:-default}`. The value of any other form is unknown."""
        opening, target, *rest = node.children
        name = _text(target).removesuffix("[@]").removesuffix("[*]")
        has_default = len(rest) > 1 and rest[0].type in (":-", "-", ":=", "=")
        before = _text(opening).partition("$")[0]  # within quotes, the parser counts white space towards the sign
        if name in ("@", "*"):
            return before
        if has_default:
            return before + (self.variables.get(name) or "".join(map(self._value, rest[1:-1])))
        if len(rest) > 1:
            return before + _unknown(_text(node))
        return before + self.variables.get(name, _unknown(f"${name}"))

    def _calculated(self, text: str) -> str:
        def value(node: ast.AST) -> int:
            if isinstance(node, ast.BinOp):
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            return int(self.variables[node.id] if isinstance(node, ast.Name) else ast.unparse(node))

        try:
            return str(value(ast.parse(text.strip()[:1000], mode="eval").body))
        except (SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError):
            lacking = re.search(f"{UNKNOWN}.*?{UNKNOWN}", text)
            return lacking[0] if lacking else _unknown(f"$({''.join(text.split())})")


def _errors(node: Node) -> Iterator[Node]:
    """Yield the nodes that the parser passed over, and those that it had to add."""
    if node.is_error or node.is_missing:
        yield node
    for child in node.children:
        if child.has_error or child.is_error:
            yield from _errors(child)


def _loose_ends(error: Node) -> list[Node]:
    """Return the parts of a parse error that are no complete piece of syntax."""
    return [child for child in error.children if not child.is_named] if error.children else [error]


def _is_a_script(here_document: Node) -> bool:
    """Return whether a here-document is a job's script or a shell's input, and not some other program or text."""
    statement = here_document.parent and here_document.parent.parent
    is_for_a_shell = statement is not None and _text(statement).split()[0] in ("sbatch", "bash", "sh")
    return is_for_a_shell or _text(here_document).lstrip().startswith("#!")


def _text(node: Node) -> str:
    return (node.text or b"").decode().translate(_SHOW)


def _line(node: Node) -> int:
    return node.start_point.row + 1


def _unescaped(source: bytes) -> str:
    return re.sub(r"\\\n|\\(.)", r"\1", source.decode()).translate(_SHOW)


def _unknown(expression: str) -> str:
    return UNKNOWN + "_".join(expression.split()) + UNKNOWN
