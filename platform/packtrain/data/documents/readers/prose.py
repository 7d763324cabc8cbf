"""Deciding from a plain text file's first lines whether each line is a document, or the file is running prose."""

from __future__ import annotations

import itertools
import re
from typing import Literal

AMBIGUOUS = (
    "it is not clear what one document is in this file, since it has {}. Set the source's `document` to file (the "
    "whole file), paragraph (the text between blank lines) or line"
)
_ENDS_A_SENTENCE = re.compile(r"""[.!?…。！？।؟]["'”’»)\]」_*]*$""")  # noqa: RUF001
_HAS_A_SENTENCE_END = re.compile(r"""[.!?…।؟]["'”’»)\]_*]*(\s|$)|[。！？]""")  # noqa: RUF001
_WRAPPING_WIDTHS = range(20, 201)  # characters


def unit_of_text(head: str) -> tuple[Literal["line", "file"] | None, str]:
    """Return `file` for hard-wrapped prose and `line` for a list of texts, or None with the reason for the doubt.

    A wrapped line nearly reaches the file's usual width, and its sentence goes on in the next line.
    """
    lines = [line.rstrip() for line in head.strip().splitlines()]
    filled = [line for line in lines if line]
    if len(filled) < 2:
        return "line", ""
    width = sorted(map(len, filled))[len(filled) * 9 // 10]
    if width < _WRAPPING_WIDTHS.start:
        return "line", ""
    breaks = [(line, following) for line, following in itertools.pairwise(lines) if line and following]
    has_sentences = 10 * sum(bool(_HAS_A_SENTENCE_END.search(line)) for line in filled) >= len(filled)
    wrapped = sum(
        len(line) >= 0.7 * width and not _ENDS_A_SENTENCE.search(line) and not following.lstrip()[0].isupper()
        for line, following in (breaks if has_sentences and width in _WRAPPING_WIDTHS else ())
    )
    if wrapped > 0.5 * len(breaks):
        return "file", ""
    if wrapped > 0.25 * len(breaks):
        return None, "sentences that go on in the next line"
    if len(filled) - 1 - len(breaks) >= 0.1 * (len(filled) - 1):
        return None, "blank lines between its lines"
    if 0.2 <= sum(line[0].isspace() for line in filled) / len(filled) <= 0.95:
        return None, "indented lines"
    return "line", ""
