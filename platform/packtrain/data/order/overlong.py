"""Refusing conversations, pairs and masked records that are longer than a sample."""

from __future__ import annotations

from collections.abc import Sequence

from packtrain.data.cache.corpus import Corpus
from packtrain.data.cache.files import read_entries
from packtrain.errors import InputError

_KINDS = {"chat": "conversation", "pairs": "pair", "masked tokens": "record"}


def has_overlong_records(corpus: Corpus, seq_len: int) -> bool:
    """Return whether a record is longer than a sample. Text has none such, since it is cut without losing a token."""
    return corpus.description["format"] != "text" and corpus.description["longest"] > seq_len


def overlong_error(corpora: Sequence[Corpus], seq_len: int, key: str) -> InputError:
    """Describe the overlong records of all corpora at once, so that the advised length holds every one of them.

    `key` is the recipe key that sets `seq_len`.
    """
    affected = {each.name: each for each in corpora if has_overlong_records(each, seq_len)}.values()
    count = sum(
        int((block["length"] > seq_len).sum()) for each in affected for block in read_entries(each.file("entries"))
    )
    total = sum(each.description["documents"] for each in affected)
    corpus = max(affected, key=lambda each: each.description["longest"])
    longest = corpus.description["longest"]
    entry = next(entry for block in read_entries(corpus.file("entries")) for entry in block[block["length"] == longest])
    return InputError(
        f"{count:,} of {total:,} {_KINDS[corpus.description['format']]}s {'is' if count == 1 else 'are'} longer than "
        f"data.seq_len, which is {seq_len}. The longest has {longest} tokens "
        f"({corpus.origin(entry['file'], entry['row'])}). Set {key}={longest} to hold them all, or "
        "data.overlong=truncate to cut off their ends, or data.overlong=drop to leave them out"
    )
