"""Finding a record's images, in its image column and its typed parts, and putting a mark for each into its messages.

The record that is left holds only text, so the readers of conversations, pairs and tasks need know nothing of images.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from packtrain.data.documents.records import Broken, Conversation, Pair, Skipped, fold
from packtrain.data.documents.shapes.fields import IMAGE_FIELDS
from packtrain.data.documents.shapes.values import UnreadableValue, is_absent, parsed
from packtrain.data.images.decoding import BadImage, content_of
from packtrain.data.images.marks import MARK, MARKER, images_of
from packtrain.recipe.data import Columns

STRAY_MARKER = f"{MARKER} markers in records that have no image, which are trained as text"
_IMAGE_PARTS = ("image", "image_url", "input_image")
_DEEPEST = 6  # a part lies in a message's content, in a list of messages that a field may wrap

MarkOf = Callable[[Any], str]  # is given an image's path, URL or bytes


class TextRecord(NamedTuple):
    """A record without its images. A typed part has become its image's mark, or a marker if it held none."""

    record: Any
    marks: list[str] | None  # of the images in its column, or None if it has no such column
    has_parts: bool = False


def without_images(record: Any, columns: Columns, mark_of: MarkOf) -> TextRecord:
    """Take the images out of a record. `columns` is the source's."""
    if not isinstance(record, Mapping):
        return TextRecord(record, None)
    passed_over = {fold(key) for key, name in columns.items() if name is None}
    stated = columns.get("images")
    usual = {fold(stated)} if stated else {*IMAGE_FIELDS} - passed_over
    names = [name for name in record if fold(name) in usual]
    parts: list[Any] = []

    def in_text(value: Any, depth: int) -> Any:
        if isinstance(value, str):
            if MARK.search(value):
                raise BadImage("its text holds the private characters U+E002 and U+E003; remove them")
            if (
                not depth
                and value.lstrip().startswith("[")
                and '"type"' in value
                and 'image"' in value.replace("_url", "")
            ):
                return in_text(_parsed_if_json(value), 1)
        elif isinstance(value, list) and depth < _DEEPEST and value and not isinstance(value[0], int | float):
            return [in_text(each, depth + 1) for each in value]
        elif isinstance(value, Mapping) and depth < _DEEPEST:
            return {
                key: in_a_message(each) if key in ("content", "value") else in_text(each, depth + 1)
                for key, each in value.items()
            }
        return value

    def in_a_message(content: Any) -> Any:
        return list(map(in_a_part, content)) if isinstance(content, list) else in_text(content, _DEEPEST)

    def in_a_part(part: Any) -> Any:
        if not (isinstance(part, Mapping) and fold(part.get("type")) in _IMAGE_PARTS):
            return in_text(part, _DEEPEST - 1)
        parts.append(content := content_of(part))
        return {"type": "text", "text": MARKER if content is None else mark_of(content)}

    text = {
        name: None if name in names else value if fold(name) in passed_over else in_text(value, 0)
        for name, value in record.items()
    }
    filled = [cells for name in names if (cells := _cells(record[name]))]
    if len(filled) > 1:
        raise BadImage(f"it has images in both {names[0]} and {names[1]}; name one with `columns: {{images: FIELD}}`")
    marks = [mark_of(each) for cells in filled for each in cells] if names or stated else None
    return TextRecord(text | ({stated: None} if stated and not names else {}), marks, bool(parts))


def _parsed_if_json(value: str) -> Any:
    try:
        return parsed(value, "")
    except UnreadableValue:
        return value


def _cells(value: Any) -> list[Any]:
    value = _parsed_if_json(value) if isinstance(value, str) and value.lstrip().startswith(("[", "{")) else value
    cells = map(content_of, value if isinstance(value, list | tuple) else [value])
    return [each for each in cells if not is_absent(each)]


def with_marks(conversation: Conversation, found: TextRecord) -> Conversation:
    """Replace the conversation's markers with the marks of its record's images.

    Where it has images and no marker, they come before the user's first message, as in TRL.
    """
    messages = [dict(message) for message in conversation.messages]
    if found.marks is None and not found.has_parts:
        return conversation
    marks = list(found.marks or ())
    markers = sum(message["content"].count(MARKER) for message in messages)
    asking = next((message for message in messages if message["role"] == "user"), None)
    if asking and not markers and not found.has_parts:
        asking["content"], markers = MARKER * len(marks) + asking["content"], len(marks)
    if markers != len(marks):
        raise BadImage(
            f"it has {markers} {MARKER} markers or image parts, and {len(marks)} images for them; give it one for each"
        )
    for message in messages:
        first, *rest = message["content"].split(MARKER)
        message["content"] = first + "".join(marks.pop(0) + following for following in rest)
    if images_of(message for message in messages if message["role"] == "assistant"):
        raise BadImage("an answer holds an image, which the model cannot learn to write; move it to a user's message")
    return replace(conversation, messages=messages)


def document_with_marks(document: Any, found: TextRecord) -> Any:
    """Do as `with_marks` does, for whatever the record was read as."""
    if isinstance(document, Pair):
        return replace(
            document, chosen=with_marks(document.chosen, found), rejected=with_marks(document.rejected, found)
        )
    if isinstance(document, Conversation) and document.as_plain_text != "always":
        return with_marks(document, found)
    if (found.marks or found.has_parts) and not isinstance(document, Broken | Skipped):
        raise BadImage("it has images, which only a conversation can hold; give it messages, or a prompt and an answer")
    return document


def has_a_stray_marker(document: Any) -> bool:
    sides = (document.chosen, document.rejected) if isinstance(document, Pair) else (document,)
    return any(MARKER in each["content"] for side in sides if isinstance(side, Conversation) for each in side.messages)
