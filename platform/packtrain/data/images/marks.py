"""The text that stands for an image in a message, from the reading of its record until it is tokenised."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

MARKER = "<image>"  # as users' records have it
MARK = re.compile("\ue002([0-9a-f]+):([0-9]+)x([0-9]+)\ue003")


class StoredImage(NamedTuple):
    """An image that the token cache holds under `key`, which is a hash of its bytes. The size is the upright one."""

    key: str
    width: int
    height: int

    @property
    def mark(self) -> str:
        return f"\ue002{self.key}:{self.width}x{self.height}\ue003"

    @classmethod
    def of(cls, found: re.Match[str]) -> StoredImage:
        return cls(found[1], int(found[2]), int(found[3]))


def images_of(messages: Iterable[Mapping[str, Any]]) -> list[StoredImage]:
    return [StoredImage.of(found) for message in messages for found in MARK.finditer(message["content"])]


def with_image_parts(message: dict[str, Any]) -> dict[str, Any]:
    """Return a message whose marks have become typed parts, as the chat template of an image-text model takes them."""
    content = message["content"]
    text = content if isinstance(content, str) else content[0]["text"]
    first, *rest = MARK.split(text)[:: MARK.groups + 1]
    if not rest:
        return message
    parts = [{"type": "text", "text": first}]
    for following in rest:
        parts += {"type": "image"}, {"type": "text", "text": following}
    return message | {"content": [part for part in parts if part.get("text") != ""]}
