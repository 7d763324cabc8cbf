"""Tokenising one part: a few megabytes of documents. A pure function, so it can run on any node."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from packtrain.data.cache import UNTRAINED
from packtrain.data.chat import ChatRenderer, TemplateMismatch
from packtrain.data.records import Document
from packtrain.data.tokenizer import Codec

SUMMARY = np.dtype([("hash", "<u8"), ("length", "<u4"), ("first_target", "<u4"), ("largest", "<u4")])
_SLICE = 1 << 19  # characters given to the tokenizer at once; its results take 100 times the text's memory


@dataclass(frozen=True)
class Part:
    tokens: np.ndarray  # every document's, end to end
    summaries: np.ndarray  # one a document; first_target is 0 where nothing is trained
    problems: dict[int, str]  # by document


def tokenize(codec: Codec, documents: list[Any]) -> Part:
    problems: dict[int, str] = {}
    chat = isinstance(documents[0], list)
    encoded = _conversations(codec, documents, problems) if chat else _texts(codec, documents)
    lengths = np.fromiter(map(len, encoded), np.int64, len(encoded))
    tokens = np.concatenate(encoded)
    summaries = np.zeros(len(encoded), SUMMARY)
    summaries["hash"] = [xxhash.xxh3_64_intdigest(ids.data) for ids in encoded]
    summaries["length"] = lengths
    starts = (lengths.cumsum() - lengths)[lengths > 0]
    summaries["largest"][lengths > 0] = np.maximum.reduceat(tokens & ~UNTRAINED, starts) if len(starts) else 0
    summaries["first_target"] = [_first_target(ids) for ids in encoded] if chat else lengths > 1
    return Part(tokens if tokens.max(initial=0) >> 16 else tokens.astype(np.uint16), summaries, problems)


def _first_target(ids: np.ndarray) -> int:
    targets = np.flatnonzero(ids[1:] < UNTRAINED)
    return int(targets[0]) + 1 if len(targets) else 0


def _slices(texts: list[str]) -> list[list[str]]:
    slices: list[list[str]] = []
    room = 0
    for text in texts:
        if room <= 0:
            slices.append([])
            room = _SLICE
        slices[-1].append(text)
        room -= len(text)
    return slices


def _texts(codec: Codec, documents: list[Document]) -> list[np.ndarray]:
    """Text gets what the tokenizer adds (a BOS, say) and one end token. Token ids stay as they are."""
    texts, eos = [document for document in documents if isinstance(document, str)], codec.eos
    if codec.is_bytes:
        lists: Any = (list(text.encode()) for text in texts)
    else:
        lists = (each.ids for some in _slices(texts) for each in codec.tokenizer.encode_batch_fast(some))
    ended = (np.array(ids if eos is None or ids[-1:] == [eos] else [*ids, eos], np.uint32) for ids in lists)
    return [document if isinstance(document, np.ndarray) else next(ended) for document in documents]


def _conversations(codec: Codec, documents: list[Any], problems: dict[int, str]) -> list[np.ndarray]:
    render = ChatRenderer(codec)
    rendered = []
    for index, messages in enumerate(documents):
        try:
            rendered.append(render(messages))
        except TemplateMismatch as error:
            problems[index] = str(error)
            rendered.append(("", []))
    # The template writes the BOS if the model wants one, so the tokenizer adds nothing.
    slices = _slices([text for text, _ in rendered])
    encodings = (each for some in slices for each in codec.tokenizer.encode_batch(some, add_special_tokens=False))
    result = []
    for encoding, (_, spans) in zip(encodings, rendered, strict=True):
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        trained = np.zeros(len(starts), bool)
        for start, end in spans:
            trained |= (np.maximum(ends, starts + 1) > start) & (starts < end)
        ids = np.array(encoding.ids, np.uint32)
        result.append(np.where(trained, ids, ids | UNTRAINED))
    return result
