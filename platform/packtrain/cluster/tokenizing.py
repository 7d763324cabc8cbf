"""Reading and tokenising large sources as Ray tasks."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

from packtrain.cluster.connection import Connection
from packtrain.data.cache.access import Cache
from packtrain.data.cache.parts import PartDocuments
from packtrain.data.cache.reading import Reading, ReportBytesRead, SpanReader, Tokenizing, UnreadableRecord
from packtrain.data.cache.spans import Span
from packtrain.data.documents.records import Document, Numbers
from packtrain.data.documents.tokenize import TokenizedPart, tokenize
from packtrain.data.documents.tokenizer import Codec
from packtrain.errors import InputError
from packtrain.storage.landmark import Landmark
from packtrain.storage.location import Location

_WORTH_A_CLUSTER = 1 << 24  # bytes in a source
_TASK_BYTES = 1 << 24
_TASK_SPANS = 256
_OUT_OF_SIGHT = "out of sight"
_CACHE = "cache"
_STORE = "store"


class _Targets(NamedTuple):
    """Landmarks by which a node tells that the driver's folders are the ones that it has at those paths."""

    cache: Landmark
    store: Landmark | None


def _tokenize_on_one_core(codec: Codec, documents: list[Document], numbers: list[Numbers]) -> TokenizedPart:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return tokenize(codec, documents, numbers)


def _read_on_one_core(reading: Reading, spans: list[Span], cache: Cache, targets: _Targets) -> tuple[str, Any]:
    """Read and tokenise spans in a Ray task. Return where the results went, and any cause of an early stop."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    to_store = cache.publishes or not cache.writes_here or not targets.cache.is_in_sight()
    if to_store and not (targets.store and targets.store.is_in_sight()):
        return _OUT_OF_SIGHT, None
    try:
        if any(span.input.has_changed() for span in spans):
            return _OUT_OF_SIGHT, None
    except OSError:  # the node has no credentials for the bucket, say
        return _OUT_OF_SIGHT, None
    # What a node's own cache holds under the same path would be found there, and then be missing from the store.
    cache = replace(cache, root=cache.root if targets.cache.is_in_sight() else cache.root / "unused")
    try:
        stopped = SpanReader(reading, cache.for_a_task(not to_store), _OnOneThread()).read(spans)
    except (InputError, OSError) as error:
        return _CACHE, error
    return _STORE if to_store else _CACHE, stopped


class _OnOneThread(Tokenizing):
    def capacity(self) -> int:
        return 1


def _units(spans: Sequence[Span]) -> Iterator[list[Span]]:
    """Group the spans into the work of one task each, so that small files go together."""
    unit = list[Span]()
    size = 0
    for span in spans:
        if unit and (size + span.size > _TASK_BYTES or len(unit) == _TASK_SPANS):
            yield unit
            unit = []
            size = 0
        unit.append(span)
        size += span.size
    yield unit


class ClusterTokenizing(Tokenizing):
    """Tokenises with Ray tasks, each of which reads its spans and stores the result.

    Ray runs a task again if its node is lost.

    What a node cannot see, such as a dataset in the driver's memory, the driver reads, and the tasks only tokenise.
    """

    fills_the_store = True

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection = connection
        self._cpus = 0
        self._shared: tuple[Codec, Any] | None = None

    def capacity(self) -> int:
        return self._cpus + super().capacity()

    def _uses_the_cluster(self, reading: Reading) -> bool:
        if self._connection.embedded or reading.source_bytes < _WORTH_A_CLUSTER:
            return False
        self._connection.open()
        import ray

        self._cpus = self._cpus or int(ray.available_resources().get("CPU", 0))
        return self._cpus > 0

    def _task(self, function: Any) -> Any:
        import ray

        # Without events, these tasks stay out of the job page's progress bar.
        return ray.remote(num_cpus=1, scheduling_strategy="SPREAD", max_retries=10, enable_task_events=False)(function)

    def submit(self, reading: Reading, batch: PartDocuments) -> Future[TokenizedPart]:
        if not self._uses_the_cluster(reading):
            return super().submit(reading, batch)
        import ray

        if self._shared is None or self._shared[0] is not reading.codec:
            self._shared = reading.codec, ray.put(reading.codec)
        return self._task(_tokenize_on_one_core).remote(self._shared[1], batch.documents, batch.numbers).future()

    def read(
        self, reading: Reading, spans: Sequence[Span], cache: Cache, done: ReportBytesRead
    ) -> UnreadableRecord | None:
        if not (spans[0].input.location and self._uses_the_cluster(reading)):
            return super().read(reading, spans, cache, done)
        import ray

        store = Landmark.placed(cache.store.folder) if cache.store else None
        targets = _Targets(Landmark.placed(Location.of(cache.root)), store)
        task = self._task(_read_on_one_core)
        shared = ray.put(reading)
        task_cache = cache.for_a_task(cache.writes_here)
        units = _units(spans)
        running = deque[tuple[list[Span], Any]]()
        try:
            while True:
                most = 4 * max(int(ray.cluster_resources().get("CPU", 0)), 1)  # the cluster may grow meanwhile
                while len(running) < most and (unit := next(units, None)):
                    running.append((unit, task.remote(shared, unit, task_cache, targets)))
                if not running:
                    return None
                unit, call = running.popleft()
                written_to, stopped = ray.get(call)
                if written_to == _OUT_OF_SIGHT:
                    stopped = super().read(reading, unit, cache, lambda _: None)
                elif written_to == _STORE:
                    cache.publishes = True
                if isinstance(stopped, Exception):
                    raise stopped
                if stopped:
                    return stopped
                done(sum(span.size for span in unit))
        finally:
            for _, call in running:
                ray.cancel(call)
