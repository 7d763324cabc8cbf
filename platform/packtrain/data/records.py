"""What a record means: text, a conversation or token ids, whatever file it came from."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from packtrain.encoding import first_undecoded
from packtrain.recipe.sections import Source

MAX_RECORD = 1 << 24  # characters
TOO_LARGE = f"the record is longer than the limit of {MAX_RECORD:,} characters; split it"

Conversation = list[dict[str, Any]]
Document = str | Conversation | np.ndarray


@dataclass(frozen=True)
class Broken:
    """A record that cannot be read. `final`: nothing after it in the file can be either."""

    problem: str
    final: bool = False


Records = Iterator[tuple[int, Any]]  # each record with its line or row, from 1; a record may be Broken

_CHAT_FIELDS = (
    ("messages",), ("conversations",), ("conversation",), ("prompt", "completion"), ("prompt", "response"),
    ("instruction", "output"), ("instruction", "response"),
)  # fmt: skip
_TEXT_FIELDS = (("text",), ("content",), ("input_ids",), ("tokens",), ("token_ids",))
_ID_FIELDS = ("input_ids", "tokens", "token_ids")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant", "model": "assistant"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


class _Unreadable(Exception):
    pass


def fold(name: Any) -> str:
    return str(name).strip().casefold()


def choose_fields(names: Iterable[Any], source: Source) -> dict[str, Any] | None:
    """Of a record's field names, those to read, keyed by their usual spelling. None if they are not there."""
    names = list(names)
    found: dict[str, list[Any]] = {}
    for name in names:
        found.setdefault(fold(name), []).append(name)
    if source.field:
        if source.field in names and names.count(source.field) == 1:
            return {fold(source.field): source.field}
        shapes: tuple[tuple[str, ...], ...] = ((fold(source.field),),)
    else:
        shapes = {"chat": _CHAT_FIELDS, "text": _TEXT_FIELDS}.get(source.format or "", _CHAT_FIELDS + _TEXT_FIELDS)
    for shape in shapes:
        if all(name in found for name in shape):
            extra = {"instruction": ("input", "context", "system", "history"), "prompt": ("system",)}
            wanted = [name for name in (*shape, *(extra.get(shape[0], ()) if len(shape) > 1 else ())) if name in found]
            return None if any(len(found[name]) > 1 for name in wanted) else {name: found[name][0] for name in wanted}
    return None


def missing_field(names: Iterable[Any], source: Source) -> Broken:
    listed = ", ".join([str(name)[:40] for name in names][:30]) or "none"
    wanted = f"field {source.field}" if source.field else f"field that holds {source.format or 'text or chat'}"
    return Broken(f"there is no single {wanted}; the fields found are: {listed}. Name one in the source's `field`")


class Interpreter:
    """Turns one source's records into documents."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._names: tuple[Any, ...] | None = None
        self._fields: dict[str, Any] | None = None

    def __call__(self, record: Any) -> Document | Broken | None:
        """None for a null or empty record."""
        try:
            document = self._document(record)
        except _Unreadable as error:
            return Broken(str(error))
        wanted = self._source.format
        if (
            wanted
            and isinstance(document, str | list | np.ndarray)
            and isinstance(document, list) != (wanted == "chat")
        ):
            return Broken(f"the source's format is {wanted} but this record is not; correct or remove `format`")
        return document

    def _document(self, record: Any) -> Document | Broken | None:
        if isinstance(record, Broken):
            return record
        if not isinstance(record, Mapping):
            return _value(record)
        if not record:
            return None
        if (names := tuple(record)) != self._names:
            self._names, self._fields = names, choose_fields(names, self._source)
        if self._fields is None:
            return missing_field(names, self._source)
        values = {usual: record[name] for usual, name in self._fields.items()}
        if len(values) > 1:
            return _exchange(values)
        ((name, value),) = values.items()
        holds_list = (name,) in _CHAT_FIELDS or name in _ID_FIELDS or self._source.format == "chat"
        if isinstance(value, str) and holds_list and value.lstrip().startswith("["):  # a list in a CSV cell
            try:
                value = json.loads(value, strict=False)
            except (ValueError, RecursionError):
                raise _Unreadable(f"the field {name} holds a list that is not valid JSON") from None
        return _value(value)


def _value(value: Any) -> Document | None:
    if not isinstance(value, list | np.ndarray):
        text = _text(value)
        return text if text and not text.isspace() else None
    if len(value) == 0:
        return None
    if isinstance(value[0], Mapping):
        return _conversation(list(value))
    if len(value) > MAX_RECORD:
        raise _Unreadable(TOO_LARGE)
    if isinstance(value, np.ndarray) or all(type(each) is int for each in value):
        ids = np.asarray(value)
        if ids.dtype.kind in "iu" and ids.min() >= 0 and ids.max() < 1 << 31:
            return ids.astype(np.uint32)
    raise _Unreadable("the field holds a list that is neither messages nor token ids from 0 up")


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        value = value.decode("utf-8", "surrogateescape")
    if isinstance(value, Mapping | list):
        raise _Unreadable(f"the field holds a {'list' if isinstance(value, list) else 'mapping'}, not text")
    if value is None or value != value:  # NaN is how data frames write null
        return ""
    text = json.dumps(value) if isinstance(value, bool) else str(value)
    if len(text) > MAX_RECORD:
        raise _Unreadable(TOO_LARGE)
    if first_undecoded(text) is not None:
        raise _Unreadable("the text is not valid Unicode (a stray byte or half of a surrogate pair); repair it")
    return text


def _exchange(values: dict[str, Any]) -> Conversation | None:
    """Prompt and completion, or Alpaca's instruction, input and output."""
    question = values.get("prompt", values.get("instruction"))
    answer = values.get("completion", values.get("output", values.get("response")))
    turns = [{"role": "system", "content": system}] if (system := _text(values.get("system"))) else []
    for pair in values.get("history") or ():
        if not isinstance(pair, list) or len(pair) != 2:
            raise _Unreadable("history must be a list of [question, answer] pairs")
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    if not isinstance(question, list):
        parts = (_text(question), _text(values.get("input")), _text(values.get("context")))
        question = [{"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}]
    if not isinstance(answer, list):
        answer = [{"role": "assistant", "content": answer}]
    return _conversation(turns + question + answer)


def _conversation(messages: list[Any]) -> Conversation | None:
    turns = []
    for number, message in enumerate(messages, 1):
        fields = {fold(key): value for key, value in message.items()} if isinstance(message, Mapping) else {}
        role = fold(fields.get("role") or fields.get("from") or "")
        role = _ROLES.get(role, role)
        if role not in _KNOWN_ROLES:
            raise _Unreadable(f"message {number} has the role {role!r}; use system, user, assistant or tool")
        if not fields.keys() & {"content", "value", "tool_calls"}:
            raise _Unreadable(f"message {number} has no content; its fields are: {', '.join(fields)}")
        content = fields.get("content", fields.get("value"))
        if isinstance(content, list):
            if not all(isinstance(part, Mapping) and part.get("type") == "text" for part in content):
                raise _Unreadable(f"message {number} holds something other than text")
            content = "".join(_text(part.get("text")) for part in content)
        others = {key: fields[key] for key in ("tool_calls", "tool_call_id", "name") if fields.get(key)}
        turns.append({"role": role, "content": _text(content), **others})
    if sum(len(turn["content"]) for turn in turns) > MAX_RECORD:
        raise _Unreadable(TOO_LARGE)
    answers = [turn for turn in turns if turn["role"] == "assistant"]
    return None if answers and not any(turn["content"].strip() or "tool_calls" in turn for turn in answers) else turns
