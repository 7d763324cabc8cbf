"""The words of a shell script's commands, with its variables filled in. Nothing is ever run."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from packtrain.errors import InputError

UNKNOWN = "\0"  # on both sides of the name of a variable that has no value
_LONGEST = 1 << 20
_ARITHMETIC = r"\$\(\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)\)"
_SUBSTITUTION = rf"{_ARITHMETIC}|\$\((?:[^()]|\([^()]*\))*\)|`[^`]*`|\$\{{(?:[^{{}}]|\{{[^{{}}]*\}})*\}}|\$\w+|\$[@*]"
_PIECE = re.compile(rf"""{_SUBSTITUTION}|"(?:\\.|[^"\\])*"|'[^']*'|\\.|<[^<>\n]*>|[^\s;&|()"'\\]""", re.S)
_TOKEN = re.compile(rf"(?:[ \t]|\\\n)+|#[^\n]*|[\n;&|()]|(?:{_PIECE.pattern})++", re.S)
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

    def read(self, text: str) -> Script:
        depth = 0
        for line, words in self._statements(text):
            depth += (words[0] in ("if", "case", "for", "while")) - (words[0] in ("fi", "esac", "done"))
            while words and words[0] in ("export", "local", "declare", "readonly", "then", "else", "do"):
                words.pop(0)
            while words and (found := re.fullmatch(r"(\w+)(\+?)=(.*)", words[0], re.S)):
                name, value = found[1], self._expanded(found[3])
                words.pop(0)
                if words[:1] == ["("]:
                    value, words = " " + " ".join(map(self._expanded, words[1:-1])), []
                self.variables[name] = self.variables.get(name, "") * bool(found[2]) + value
                if len(self.variables[name]) > _LONGEST:
                    raise InputError(f"{self.name}, line {line}: {name} grows past {_LONGEST:,} characters; shorten it")
                self.conditional.pop(name, None) if depth <= 0 else self.conditional.update({name: line})
            self.commands.append(" ".join(map(self._expanded, words)).split())
        return self

    def _statements(self, text: str) -> Iterator[tuple[int, list[str]]]:
        words, at, line, in_array = list[str](), 0, 1, False
        while at < len(text):
            if (found := _TOKEN.match(text, at)) is None:
                raise InputError(f"{self.name}, line {line}: a quote is never closed; close it")
            token, at = found[0], found.end()
            if token == "(" and words and words[-1].endswith("="):
                words, in_array = [*words, token], True
            elif token == ")" and in_array:
                words, in_array = [*words, token], False
            elif token in "\n;&|()" and not in_array and words:
                yield line, words
                words = []
            elif token not in "\n;&|()" and token.replace("\\\n", "").strip() and not token.startswith("#"):
                words.append(token)
            line += token.count("\n")
        if words:
            yield line, words

    def _expanded(self, word: str) -> str:
        def piece(found: re.Match[str]) -> str:
            text = found[0]
            if text[0] == '"':
                return re.sub(rf"\\.|{_SUBSTITUTION}", piece, text[1:-1], flags=re.S)
            if text[0] in "'\\":
                return text[1:-1] if text[0] == "'" else text[1].strip("\n")
            return self._substituted(text) if text[0] in "$`" and len(text) > 1 else text

        return _PIECE.sub(piece, word)

    def _substituted(self, text: str) -> str:
        if text in ("$@", "$*"):
            return ""
        if text.startswith("$(("):
            return self._calculated(self._expanded(f'"{text[3:-2]}"'))
        if found := re.fullmatch(r"\$(\w+)|\$\{(\w+)(?:\[[@*]\])?(?::?[-=](.*))?\}", text, re.S):
            name = found[1] or found[2]
            if name in self.variables or found[3] is not None:
                return self.variables.get(name) or self._expanded(found[3] or "")
            text = f"${name}"
        return UNKNOWN + "_".join(text.split()) + UNKNOWN

    def _calculated(self, text: str) -> str:
        def value(node: ast.AST) -> int:
            if isinstance(node, ast.BinOp):
                return _OPERATORS[type(node.op)](value(node.left), value(node.right))
            return int(self.variables[node.id] if isinstance(node, ast.Name) else ast.unparse(node))

        try:
            return str(value(ast.parse(text.strip()[:1000], mode="eval").body))
        except (SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError):
            lacking = re.search(f"{UNKNOWN}.*?{UNKNOWN}", text)
            return lacking[0] if lacking else f"{UNKNOWN}$(({''.join(text.split())})){UNKNOWN}"
