"""A source's corpus: all of its spans' documents, sorted by the hash of their tokens."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from packtrain.data.cache.access import Cache
from packtrain.data.cache.files import PART, key_of, listed_keys, sort_by_key
from packtrain.data.cache.image_store import IMAGES, listed_images, stamp_of_images
from packtrain.data.cache.parts import files_of, has_part
from packtrain.data.cache.reading import Reading, SpanReader, Tokenizing, UnreadableRecord
from packtrain.data.cache.spans import Catalogue, Span
from packtrain.data.cache.upgrades import first_parts_cut_in_one_pass
from packtrain.data.documents.sources import SourceFile
from packtrain.data.documents.tokenizer import Codec
from packtrain.errors import InputError
from packtrain.recipe.data import Source
from packtrain.storage.claims import Claim
from packtrain.storage.location import map_in_threads

# Raised whenever some record comes to be read differently. A source is then read again, and only those parts are
# tokenised again whose documents have changed.
READING_VERSION = 4
_READING_VERSION_OF_THE_FIRST_DEFAULTS = 3
SELECTION_VERSION = 3  # the default of `data.selection_version`
_MOST_NAMES = 40
_SPANS_AT_ONCE = 32

# Called with a source's name, the bytes of its text that are done, and the size of what is to be read.
ReportProgress = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Corpus:
    cache: Cache
    name: str  # of its folder, in the cache and in the store
    inputs: list[SourceFile]
    description: dict[str, Any]
    claim: Claim | None = field(default=None, compare=False)
    selection_version: int = SELECTION_VERSION  # see `order/selection.py`
    prefix_limit: int | None = 0  # as `ModelConfig.prefix_limit`, for the models that will compute it
    held_apart: tuple[Corpus, ...] = ()  # the validation corpora, whose documents are left out of this one's samples
    fields: tuple[str, ...] = ()  # the names of the numbers that are stored beside each token

    def origin(self, file: int, row: int) -> str:
        return origin(self.inputs[file], row)

    def file(self, name: str) -> Path:
        return self.cache.path(f"{self.name}/{name}")

    def part_files(self) -> list[str]:
        return [name for key in listed_keys(self.file("parts")) for name in files_of(key)]

    def publish(self) -> None:
        def needed() -> list[str]:
            spans = (f"spans/{key}" for key in dict.fromkeys(listed_keys(self.file("spans"))))
            images = dict.fromkeys(listed_images(self.file(IMAGES))) if IMAGES in self.description["sizes"] else ()
            return [*images, *self.part_files(), *filter(self.cache.has, spans)]

        self.cache.publish(self.name, self.description, needed)


def reading_version(codec: Codec) -> int:
    return _READING_VERSION_OF_THE_FIRST_DEFAULTS if codec.defaults_version == 1 else READING_VERSION


def origin(input_: SourceFile, row: int) -> str:
    return f"{input_.name}, {input_.unit} {row}"


@dataclass
class CorpusBuilder:
    cache: Cache
    codec: Codec
    skip_broken: bool
    tokenizing: Tokenizing
    progress: ReportProgress

    @functools.cached_property
    def one_pass_parts(self) -> set[str]:
        """The first parts of the cached corpora that were cut from all of their files in one pass."""
        return first_parts_cut_in_one_pass(self.cache.root)

    def open(self, source: Source, inputs: list[SourceFile]) -> Corpus:
        settings = source.model_dump(include={"field", "columns", "format", "document", "encoding", "numbers"})
        declared = self.codec.declared_tokens if self.codec.defaults_version > 1 else ()
        how = key_of(settings, self.codec.digest, self.skip_broken, reading_version(self.codec), *declared)
        cache = self.cache
        how = key_of(how, "notes the markers") if source.passes_over_images else how
        stamps = [stamp_of_images(each, source, cache) for each in inputs] if self.codec.images else []
        name = f"corpora/{key_of([each.digest for each in inputs], how, *stamps)}"
        claim = Claim(cache.root / name)
        reading = Reading(source, self.codec, self.skip_broken, _bytes_of(inputs))
        files = [
            Span(input_, number, key_of(how, stamps[number]) if stamps else how) for number, input_ in enumerate(inputs)
        ]

        def has_its_parts() -> bool:
            has_its_images = all(map(cache.has, listed_images(cache.root / name / IMAGES)))
            return has_its_images and all(has_part(cache, key) for key in listed_keys(cache.root / name / "parts"))

        description = cache.folder(name, _Build(self, reading, files).into, has_its_parts)
        return Corpus(cache, name, inputs, description, claim, fields=tuple(settings.get("numbers", ())))


def _bytes_of(pieces: list[SourceFile] | list[Span]) -> int:
    return sum(each.size for each in pieces)


class _Build:
    def __init__(self, builder: CorpusBuilder, reading: Reading, files: list[Span]) -> None:
        self.builder = builder
        self.cache = builder.cache
        self.reading = reading
        self.files = files
        self.whole = Catalogue()
        self.parts: dict[tuple[str, int], int] = {}  # each with its number
        self.span_keys: list[str] = []
        self.skipped: Counter[str] = Counter()
        self.first_broken: tuple[int, int, str] | None = None
        self.largest = (0, 0, 0)  # the largest id, its file and its row

    def into(self, draft: Path) -> dict[str, Any]:
        documents = tokens = duplicates = longest = 0
        shortest = None
        digest = xxhash.xxh3_128()
        layout = xxhash.xxh3_128()
        with (draft / "entries").open("wb") as file:
            for block in sort_by_key(self._entries(draft), draft):
                file.write(block.tobytes())
                layout.update(block.tobytes())
                digest.update(block["key"].tobytes())
                documents = documents + len(block)
                tokens = tokens + int(block["length"].sum())
                duplicates += int((block["key"][1:] == block["key"][:-1]).sum())
                longest = max(longest, int(block["length"].max()))
                shortest = min(shortest or longest, int(block["length"].min()))
        for name, keys in (("parts", self.parts), ("spans", [(key, 0) for key in self.span_keys])):
            np.array([(bytes.fromhex(key), width) for key, width in keys], PART).tofile(draft / name)
        layout.update((draft / "parts").read_bytes())
        kind = "chat" if self.whole.chat else "masked tokens" if self.whole.masked else "text"
        return {
            "source": self.reading.source.origin,
            "format": "pairs" if self.reading.source.format == "pairs" else kind,
            **self._names(),
            "digest": digest.hexdigest(),
            "layout": layout.hexdigest(),  # changes with where the tokens lie, which the digest does not
            "documents": documents,
            "tokens": tokens,
            "duplicates": duplicates,
            "shortest": shortest,
            "longest": longest,
            "largest": self.largest,
            "skipped": dict(self.skipped),
            "first_broken": self.first_broken,
        }

    def _names(self) -> dict[str, list[Any]]:
        self.whole.name(shapes=(), used_fields=(), unused_fields=(), notes=(), end_tokens=())
        names = self.whole.names
        names["unused_fields"] = sorted({*names["unused_fields"]} - {*names["used_fields"]})
        shortened = ("shapes", "used_fields", "unused_fields")
        return names | {kind: [name[:60] for name in names[kind][:_MOST_NAMES]] for kind in shortened}

    def _catalogue(self, span: Span) -> Catalogue | None:
        return None if (data := self.cache.get(f"spans/{span.key}")) is None else Catalogue.from_bytes(data)

    def _is_read(self, span: Span) -> bool:
        catalogue = self._catalogue(span)
        if catalogue and not all(self.cache.has(f"{IMAGES}/{key}") for key in catalogue.images):
            return False
        return catalogue is not None and all(has_part(self.cache, key) for key, _ in catalogue.parts)

    def _read(self, spans: list[Span], in_one_pass: bool = False) -> UnreadableRecord | None:
        total = _bytes_of(spans)
        done = 0
        builder = self.builder

        def advance(size: int) -> None:
            nonlocal done
            done = done + size
            builder.progress(self.reading.source.origin, done, total)

        read = functools.partial(Tokenizing.read, builder.tokenizing) if in_one_pass else builder.tokenizing.read
        try:
            return read(self.reading, spans, self.cache, advance) if spans else None
        finally:
            self.cache.forget_listings()

    def _read_what_is_new(self) -> tuple[list[Span], UnreadableRecord | None]:
        cache = self.cache
        spans = [each for file in self.files for each in ([file] if cache.has(f"spans/{file.key}") else file.ranges())]
        new = [span for span, is_read in zip(spans, map_in_threads(self._is_read, spans), strict=True) if not is_read]
        if len(new) == len(spans) and self._was_read_in_one_pass():
            return self.files, self._read(self.files, in_one_pass=True)
        return spans, self._read(new)

    def _was_read_in_one_pass(self) -> bool:
        """Return whether the cache has this source's parts as one pass over all of its files cuts them."""
        first_parts = self.builder.one_pass_parts
        reader = SpanReader(self.reading, self.cache, self.builder.tokenizing)
        return bool(first_parts) and reader.first_part(self.files) in first_parts

    def _entries(self, draft: Path) -> Iterator[np.ndarray]:
        spans, unreadable = self._read_what_is_new()
        lines_before: Counter[int] = Counter()
        for at in range(0, len(spans), _SPANS_AT_ONCE):
            some = spans[at : at + _SPANS_AT_ONCE]
            for span, catalogue in zip(some, map_in_threads(self._catalogue, some), strict=True):
                stopped = unreadable if unreadable and unreadable.span == span.key else None
                # A span's first document has decided whether it holds chat, but it is the source's that must.
                is_in_doubt = catalogue.chat == (not self.whole.chat) if catalogue else True
                if is_in_doubt and self.whole.chat is not None and not (stopped and stopped.broken.final):
                    span = replace(span, chat=self.whole.chat)
                    stopped = None if self._is_read(span) else self._read([span])
                    catalogue = self._catalogue(span)
                if stopped:
                    way_out = "" if stopped.broken.final else " (data.broken=skip passes over such records)"
                    where = origin(span.input, lines_before[span.file] + stopped.row)
                    raise InputError(f"{where}: {stopped.broken.problem}{way_out}")
                if catalogue is None:
                    raise OSError(f"what was read of {span.input.name} is gone again")
                if catalogue.images:
                    with (draft / IMAGES).open("a") as listed:
                        listed.writelines(f"{key}\n" for key in dict.fromkeys(catalogue.images))
                yield self._add(span, catalogue, lines_before[span.file])
                lines_before[span.file] += catalogue.lines

    def _add(self, span: Span, catalogue: Catalogue, lines_before: int) -> np.ndarray:
        whole = self.whole
        (entries,) = catalogue.entries
        whole.chat = catalogue.chat if whole.chat is None else whole.chat
        whole.masked |= catalogue.masked
        whole.name(**catalogue.names)
        self.span_keys.append(span.key)
        self.skipped.update(catalogue.skipped)
        if broken := catalogue.first_broken:
            self.first_broken = self.first_broken or (span.file, lines_before + broken[0], broken[1])
        if catalogue.parts:
            self.largest = max(self.largest, (catalogue.largest[0], span.file, lines_before + catalogue.largest[1]))
        numbers = [self.parts.setdefault((key, width), len(self.parts)) for key, width in catalogue.parts]
        entries = entries.copy()
        entries["file"], entries["part"] = span.file, np.array(numbers, np.uint32)[entries["part"]]
        entries["row"] += np.uint64(lines_before)
        return entries
