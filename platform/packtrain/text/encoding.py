"""Text files in the encodings that editors and spreadsheets save."""

import codecs
import json
import re

# Decoding with this handler puts a lone surrogate where bytes do not decode, so that the line can be named.
MARK_ERRORS = "packtrain.mark"
codecs.register_error(MARK_ERRORS, lambda error: ("\udcff", getattr(error, "end", 0)))
_SURROGATE = re.compile("[\ud800-\udfff]")


def detect_encoding(head: bytes, stated: str | None = None) -> str:
    """Return the encoding of a file that begins with `head`. A byte-order mark overrules what the user has stated."""
    detected = json.detect_encoding(head)
    return detected if detected in ("utf-8-sig", "utf-16", "utf-32") else stated or detected


def first_undecoded(text: str) -> int | None:
    """Return the index of the first character that is not valid Unicode, or None."""
    found = None if text.isascii() else _SURROGATE.search(text)
    return found.start() if found else None
