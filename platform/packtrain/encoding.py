"""Text files in the encodings that editors and spreadsheets save."""

import codecs
import re

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Decoding with this handler puts a lone surrogate where bytes do not decode, so that the line can be named.
MARK_ERRORS = "packtrain.mark"
codecs.register_error(MARK_ERRORS, lambda error: ("\udcff", getattr(error, "end", 0)))
_SURROGATE = re.compile("[\ud800-\udfff]")


def detect_encoding(head: bytes, stated: str | None = None) -> str:
    """From a file's first bytes: what its byte-order mark says, else what the user says, else UTF-8 or UTF-16."""
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    if stated:
        return stated
    even, odd = head[0:4096:2].count(0), head[1:4096:2].count(0)
    if max(even, odd) > min(len(head), 4096) // 16 and min(even, odd) <= max(even, odd) // 4:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def first_undecoded(text: str) -> int | None:
    """The index of the first character that is not valid Unicode."""
    found = None if text.isascii() else _SURROGATE.search(text)
    return found.start() if found else None
