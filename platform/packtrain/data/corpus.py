"""Reading and tokenising a source into the cache, once."""

from __future__ import annotations

import json
import zipfile
from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from packtrain.data.cache import ENTRY, build_once, key_of, sort_by_key
from packtrain.data.checksums import has_checksum, is_intact, write_checksum
from packtrain.data.records import Broken, Conversation, Document, MaskedTokens, Pair, Skipped
from packtrain.data.shapes.interpreter import Interpreter
from packtrain.data.sources import Input
from packtrain.data.tokenize import Findings, Part, tokenize
from packtrain.data.tokenizer import Codec
from packtrain.errors import InputError
from packtrain.recipe.sections import Source
from packtrain.storage import Location

PART_BYTES = 1 << 22
# Raised whenever some record comes to be read differently. A source is then read again, and only those parts are
# tokenised again whose documents have changed.
READING_VERSION = 2


class Tokenizing:
    """Where parts are tokenised: here, on the tokenizer's own threads, while the next part is read."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(2)

    def capacity(self) -> int:
        """How many parts to keep in flight."""
        return 2

    def submit(self, codec: Codec, documents: list[Document], source_bytes: int) -> Future[Part]:
        return self._threads.submit(tokenize, codec, documents)


# Called with a source's name, the bytes of its text that are done, and its files' size.
Progress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Corpus:
    folder: Path
    inputs: list[Input]
    description: dict[str, Any]

    def origin(self, file: int, row: int) -> str:
        return origin(self.inputs[file], row)


def origin(input_: Input, row: int) -> str:
    return f"{input_.name}, {input_.unit} {row}"


@dataclass
class _Batch:
    documents: list[Document] = field(default_factory=list)
    files: list[int] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    digest: xxhash.xxh3_128 = field(default_factory=xxhash.xxh3_128)
    size: int = 0

    def add(self, document: Document, file: int, row: int, bos: str | None) -> None:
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
        self.digest.update(b"%s%d:" % (type(document).__name__.encode(), len(data)))
        self.digest.update(data)
        self.documents.append(document)
        self.files.append(file)
        self.rows.append(row)
        self.size += len(data)


@dataclass
class CorpusBuilder:
    root: Path
    codec: Codec
    skip_broken: bool
    tokenizing: Tokenizing
    progress: Progress

    def open(self, source: Source, inputs: list[Input]) -> Corpus:
        settings = source.model_dump(include={"field", "columns", "format", "document", "encoding"})
        key = key_of([each.digest for each in inputs], settings, self.codec.digest, self.skip_broken, READING_VERSION)
        folder = self.root / "corpora" / key
        description = build_once(folder, _Build(self, source, inputs).into, self._has_its_parts)
        return Corpus(folder, inputs, description)

    def _has_its_parts(self, description: dict[str, Any]) -> bool:
        return all(_is_stored(self.root / "parts" / key) for key, _ in description["parts"])


class _Build:
    def __init__(self, builder: CorpusBuilder, source: Source, inputs: list[Input]) -> None:
        self.builder, self.source, self.inputs = builder, source, inputs
        self.size, self.done = sum(each.size for each in inputs), 0
        self.chat: bool | None = None
        self.masked, self.interpret = False, Interpreter(source)
        self.notes: set[str] = set()
        self.end_tokens: set[int] = set()
        self.parts: list[tuple[str, int]] = []
        self.skipped: Counter[str] = Counter()
        self.first_broken: tuple[int, int, str] | None = None
        self.largest = (0, 0, 0)  # the largest id, its file and its row

    def into(self, draft: Path) -> dict[str, Any]:
        documents = tokens = duplicates = longest = 0
        shortest = None
        digest = xxhash.xxh3_128()
        with (draft / "entries").open("wb") as file:
            for block in sort_by_key(self._entries(), draft):
                file.write(block.tobytes())
                digest.update(block["key"].tobytes())
                documents, tokens = documents + len(block), tokens + int(block["length"].sum())
                duplicates += int((block["key"][1:] == block["key"][:-1]).sum())
                longest = max(longest, int(block["length"].max()))
                shortest = min(shortest or longest, int(block["length"].min()))
        if changed := next((each for each in self.inputs if each.has_changed()), None):
            raise InputError(f"{changed.name} changed while it was being read; run the command again once it is whole")
        kind = "chat" if self.chat else "masked tokens" if self.masked else "text"
        return {
            "format": "pairs" if self.source.format == "pairs" else kind,
            **self.interpret.account(),
            "notes": sorted(self.notes),
            "end_tokens": sorted(self.end_tokens),
            "digest": digest.hexdigest(),
            "documents": documents,
            "tokens": tokens,
            "duplicates": duplicates,
            "shortest": shortest,
            "longest": longest,
            "largest": self.largest,
            "skipped": dict(self.skipped),
            "first_broken": self.first_broken,
            "parts": self.parts,
        }

    def _broken(self, file: int, row: int, broken: Broken) -> None:
        if broken.final or not self.builder.skip_broken:
            way_out = "" if broken.final else " (data.broken=skip passes over such records)"
            raise InputError(f"{origin(self.inputs[file], row)}: {broken.problem}{way_out}")
        self.skipped["broken"] += 1
        self.first_broken = self.first_broken or (file, row, broken.problem)

    def _batches(self) -> Iterator[_Batch]:
        interpret, batch, codec = self.interpret, _Batch(), self.builder.codec
        bos = None if codec.added_bos is None else codec.tokenizer.id_to_token(codec.added_bos)
        for file, input_ in enumerate(self.inputs):
            # A large file starts a part of its own, so that its parts survive changes to other files.
            if batch.documents and input_.size > PART_BYTES // 4:
                yield batch
                batch = _Batch()
            for row, record in input_.records():
                document = interpret(record)
                if isinstance(document, Skipped):
                    self.skipped[document.reason] += 1
                elif isinstance(document, Broken):
                    self._broken(file, row, document)
                elif self.chat is not None and self.chat != isinstance(document, Conversation):
                    self._broken(file, row, Broken("this source mixes text and chat; make two sources of it"))
                else:
                    self.chat = isinstance(document, Conversation)
                    self.masked |= isinstance(document, MaskedTokens)
                    batch.add(document, file, row, bos)
                    if batch.size >= PART_BYTES:
                        yield batch
                        batch = _Batch()
        if batch.documents:
            yield batch

    def _entries(self) -> Iterator[np.ndarray]:
        builder = self.builder
        pending: deque[tuple[_Batch, Path, Future[Part] | None]] = deque()
        for batch in self._batches():
            path = builder.root / "parts" / key_of(batch.digest.hexdigest(), builder.codec.digest)
            job = None if _is_stored(path) else builder.tokenizing.submit(builder.codec, batch.documents, self.size)
            batch.documents = []
            pending.append((batch, path, job))
            while len(pending) > builder.tokenizing.capacity():
                yield self._finish(*pending.popleft())
        for waiting in pending:
            yield self._finish(*waiting)

    def _finish(self, batch: _Batch, path: Path, job: Future[Part] | None) -> np.ndarray:
        if job is not None:
            _store(job.result(), path)
        with np.load(path.with_suffix(".npz")) as stored:
            summaries, problems = stored["summaries"], json.loads(str(stored["problems"]))
            findings = Findings(**json.loads(str(stored.get("findings", "{}"))))
            self.parts.append((path.name, int(stored["size"])))
        for index, problem in problems.items():
            self._broken(batch.files[int(index)], batch.rows[int(index)], Broken(problem))
        entries = np.zeros(len(summaries), ENTRY)
        entries["key"], entries["part"] = summaries["hash"], len(self.parts) - 1
        records = np.arange(len(summaries)) if findings.records is None else findings.records
        entries["file"], entries["row"] = np.array(batch.files)[records], np.array(batch.rows)[records]
        self.notes.update(findings.notes)
        self.end_tokens.update(findings.end_tokens)
        entries["length"], entries["first_target"] = summaries["length"], summaries["first_target"]
        entries["offset"] = summaries["length"].cumsum() - summaries["length"]
        top = int(summaries["largest"].argmax())
        self.largest = max(
            self.largest, (int(summaries["largest"][top]), int(entries["file"][top]), int(entries["row"][top]))
        )
        useful = summaries["first_target"] > 0
        if idle := int((~useful).sum()) - len(problems):
            self.skipped["nothing to train"] += idle
        self.done += batch.size
        self.builder.progress(self.source.origin, self.done, self.size)
        return entries[useful]


def _is_stored(path: Path) -> bool:
    files = path.with_suffix(".npy"), path.with_suffix(".npz")
    if not any(map(has_checksum, files)) and _matches_its_summaries(*files):  # an earlier release wrote none
        for file in files:
            write_checksum(file)
    return all(map(is_intact, files))


def _matches_its_summaries(tokens_file: Path, summaries_file: Path) -> bool:
    try:
        with np.load(summaries_file) as stored:
            summaries, tokens = stored["summaries"], np.load(tokens_file).astype(np.uint32)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return False
    documents = np.split(tokens, summaries["length"].cumsum()[:-1])
    return [xxhash.xxh3_64_intdigest(ids.data) for ids in documents] == summaries["hash"].tolist()


def _store(part: Part, path: Path) -> None:
    with Location.of(path.with_suffix(".npy")).create() as file:
        np.save(file, part.tokens)
        size = file.tell()
    with Location.of(path.with_suffix(".npz")).create() as file:
        findings = dict(vars(part.findings))
        problems = findings.pop("problems")
        np.savez(
            file, summaries=part.summaries, problems=json.dumps(problems), findings=json.dumps(findings), size=size
        )
    for suffix in (".npy", ".npz"):
        write_checksum(path.with_suffix(suffix))
