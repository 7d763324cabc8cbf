"""Text files in the encodings that editors and spreadsheets save."""

import codecs
import json
import re

# Decoding with this handler puts a lone surrogate where bytes do not decode, so that the line can be named.
MARK_ERRORS = "packtrain.mark"
codecs.register_error(MARK_ERRORS, lambda error: ("\udcff", getattr(error, "end", 0)))
_SURROGATE = re.compile("[\ud800-\udfff]")


def detect_encoding(head: bytes, stated: str | None = None) -> str:
    """From a file's first bytes: what its byte-order mark says, else what the user says, else UTF-8 or UTF-16."""
    detected = json.detect_encoding(head)
    if detected in ("utf-8-sig", "utf-16", "utf-32"):
        return detected
    # `json` judges by the first character, which in JSON is ASCII. Prose may begin in any script.
    space = re.search(rb"\0\s|\s\0", head[:256])
    return stated or (json.detect_encoding(head[space.start() // 2 * 2 :][:2]) if space else detected)


def first_undecoded(text: str) -> int | None:
    """The index of the first character that is not valid Unicode."""
    found = None if text.isascii() else _SURROGATE.search(text)
    return found.start() if found else None
