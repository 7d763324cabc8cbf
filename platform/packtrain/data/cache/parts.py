"""Parts in the cache: the documents that go into one, its name, and its two files."""

from __future__ import annotations

import io
import json
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash

from packtrain.data.cache.access import Cache
from packtrain.data.cache.files import key_of
from packtrain.data.cache.upgrades import add_missing_checksums
from packtrain.data.documents.records import Conversation, Document, MaskedTokens, Numbers, Pair
from packtrain.data.documents.tokenize import TokenizedPart, TokenizingFindings
from packtrain.data.documents.tokenizer import Codec
from packtrain.storage.arrays import open_npz

PART_BYTES = 1 << 22


@dataclass
class PartDocuments:
    """The documents of one part."""

    documents: list[Document] = field(default_factory=list)
    numbers: list[Numbers] = field(default_factory=list)  # of each document, if the objective reads any
    digest: xxhash.xxh3_128 = field(default_factory=xxhash.xxh3_128)
    size: int = 0

    def add(self, document: Document, bos: str | None, codec: Codec, numbers: Numbers) -> None:
        if isinstance(document, str):
            data = document.encode()
            if bos and document.startswith(bos):  # reading version 1 gave such a text two
                self.digest.update(b"one BOS")
        elif isinstance(document, Conversation):
            data = json.dumps(vars(document), default=str).encode()
        elif isinstance(document, Pair):
            data = json.dumps([vars(document.chosen), vars(document.rejected)], default=str).encode()
        else:
            data = (document.tokens if isinstance(document, MaskedTokens) else document).tobytes()
        sides = (document.chosen, document.rejected) if isinstance(document, Pair) else (document,)
        messages = (message for side in sides if isinstance(side, Conversation) for message in side.messages)
        if codec.defaults_version == 1:
            if any(codec.any_special_token.search(message["content"]) for message in messages):
                self.digest.update(b"special tokens")  # reading version 2 gave it them twice
        elif isinstance(document, Conversation | Pair) and codec.any_added_token_in_json.search(data.decode()):
            self.digest.update(b"as text but for %r" % [codec.declared_tokens])  # reading version 3 made tokens of them
        self.digest.update(b"%s%d:" % (type(document).__name__.encode(), len(data)))
        self.digest.update(data)
        self.documents.append(document)
        self.size += len(data)
        if numbers:
            self.numbers.append(numbers)
        for values in numbers.values():
            self.digest.update(b"number%d:" % values.size + values.tobytes())
            self.size += values.nbytes

    def key(self, codec: Codec) -> str:
        return key_of(self.digest.hexdigest(), codec.digest)


class Stored(NamedTuple):
    """What is known of a part without its tokens."""

    summaries: np.ndarray
    findings: TokenizingFindings
    size: int  # of its tokens' file


def files_of(key: str) -> tuple[str, str]:
    return f"parts/{key}.npy", f"parts/{key}.npz"


def has_part(cache: Cache, key: str) -> bool:
    """Return whether the cache has both files of the part, and they are intact."""
    add_missing_checksums(*(cache.root / name for name in files_of(key)))
    return all(map(cache.has, files_of(key)))


def find_part(cache: Cache, key: str) -> Stored | None:
    if not has_part(cache, key) or (data := cache.get(files_of(key)[1])) is None:
        return None
    with open_npz(data) as stored:
        problems = {int(index): problem for index, problem in json.loads(str(stored["problems"])).items()}
        findings = TokenizingFindings(problems, **json.loads(str(stored.get("findings", "{}"))))
        return Stored(stored["summaries"], findings, int(stored["size"]))


def store_part(cache: Cache, key: str, part: TokenizedPart) -> Stored:
    tokens = io.BytesIO()
    np.save(tokens, part.tokens)
    findings = dict(vars(part.findings))
    size = tokens.tell()
    texts = {"problems": json.dumps(findings.pop("problems")), "findings": json.dumps(findings)}
    about = io.BytesIO()
    np.savez(about, summaries=part.summaries, size=size, allow_pickle=False, **texts)
    for name, content in zip(files_of(key), (tokens, about), strict=True):
        cache.put(name, content.getvalue())
    return Stored(part.summaries, part.findings, size)
