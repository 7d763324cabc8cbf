"""A replica's rows of each global batch, read ahead of the iteration that needs them."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from packtrain.data.order.plan import Needed
from packtrain.data.order.samples import Rows, Samples
from packtrain.layout.dealing import micro_batches_by_cost, row_cost, rows_differ_in_cost
from packtrain.layout.ranks import dealt_micro_batches, micro_batches
from packtrain.node.messages import Launch, RankSpec
from packtrain.trainer.communication.mesh import Mesh
from packtrain_models.batch import PADDING, TokenBatch
from packtrain_models.batch_builder import build_batch
from packtrain_models.batch_shares import share_of
from packtrain_models.config import IGNORE
from packtrain_models.context.cutting import Cutting
from packtrain_models.devices.sizes import DEVICES
from packtrain_models.layers.distillation import REFERENCE_TOP_IDS, REFERENCE_TOP_LOGPROBS


@dataclass(frozen=True)
class Work:
    batches: list[TokenBatch]  # none for an iteration that `data.skip` passes over
    tokens: int = 0
    trained_tokens: int = 0
    flops: int = 0
    source_tokens: Mapping[str | None, int] = field(default_factory=dict)  # by the source's name
    samples: Sequence[tuple[str, int, int]] = ()  # each row's packing, its number there, and its pairs or targets
    global_size: int | None = None  # the rows of all replicas, where the recipe does not decide that


def replica_micro_batches(
    launch: Launch,
    replica: int,
    global_size: int,
    micro_size: int,
    costs_of: Callable[[range], list[int]] | None = None,
) -> Sequence[Sequence[int]]:
    """Dealt in order, or by the rows' costs if there is `costs_of`.

    Empty ones are left out, unless every micro-batch is a collective of several replicas: from ZeRO-2 on, and where
    they share experts. An expert's gradient has terms from all of those, so an exact run deals to them as to one.
    """
    layout = launch.layout
    exact = launch.recipe.train.exact
    together = layout.expert if exact else 1
    dealt = global_size, layout.data // together, replica // together, micro_size * together
    shares: Sequence[Sequence[int]]
    if costs_of:
        shares = micro_batches_by_cost(*dealt, exact, costs_of)
    else:
        shares = (dealt_micro_batches if exact else micro_batches)(*dealt)
    shares = [share[replica % together * micro_size :][:micro_size] for share in shares]
    if launch.recipe.parallel.zero > 1 or layout.expert > 1:
        return shares
    return [share for share in shares if share] or shares[:1]


def own_share(batch: TokenBatch, launch: Launch, mesh: Mesh, tiles: int, keeps_the_whole: bool = False) -> TokenBatch:
    """What this rank computes of its replica's micro-batch."""
    if mesh.context.size == 1 and tiles == 1:
        return batch
    cutting = Cutting(batch.lengths, mesh.context.size, tiles, launch.config.windows)
    keys_at_once = DEVICES[launch.device].keys_at_once
    keeps_the_whole = keeps_the_whole or reads_the_whole(launch)
    return share_of(batch, cutting, mesh.context.index, launch.token_multiple, keys_at_once, keeps_the_whole)


def reads_the_whole(launch: Launch) -> bool:
    """Whether each rank that shares a micro-batch gives the objective all of it."""
    return not launch.recipe.objective.takes_one_pass


class Feed:
    def __init__(self, launch: Launch, spec: RankSpec, mesh: Mesh) -> None:
        self._launch = launch
        self._mesh = mesh
        self._samples = Samples(launch.data, spec.tokens_root)
        self._numbers = {name: number for number, name in enumerate(launch.data.names)}
        self.reference: Callable[[str, int], np.ndarray | None] = lambda *_: None  # by packing and sample

    def training(self, last_iteration: int) -> Iterator[Work]:
        """This replica's work for each iteration after this one."""
        iterations = range(last_iteration + 1, self._launch.last_iteration + 1)
        return self._ahead(functools.partial(self._training, each) for each in iterations)

    def _training(self, iteration: int) -> Work:
        if self._launch.recipe.data.skips(iteration):
            return Work([])
        phase = self._launch.data.phase(iteration)
        config = self._launch.config
        samples = phase.samples(iteration)

        def costs_of(rows: range) -> list[int]:
            return [row_cost(config, *outline) for outline in self._samples.outlines(samples[rows.start : rows.stop])]

        by_cost = rows_differ_in_cost(config, phase.seq_len)
        return self._work(self._samples.train, samples, iteration, costs_of=costs_of if by_cost else None)

    def validation(self, iteration: int) -> Iterator[Work]:
        phase = self._launch.data.phase(iteration)
        size = phase.global_size
        samples = range(phase.validation_samples)
        read = functools.partial(self._samples.validation, phase=phase)
        parts = (samples[at : at + size] for at in samples[::size])
        return self._ahead(functools.partial(self._work, read, part, iteration) for part in parts)

    def for_scoring(self, needed: Needed) -> Iterator[Work]:
        size = needed.phase.global_size
        samples = range(len(needed.samples))
        read = functools.partial(self._samples.of_packing, needed)
        parts = (samples[at : at + size] for at in samples[::size])
        # Which samples are missing depends on the faults, so an exact run scores each by itself.
        micro_size = 1 if self._launch.recipe.train.exact else None
        work = functools.partial(self._work, read, iteration=needed.phase.start, micro_size=micro_size, whole=True)
        return self._ahead(functools.partial(work, part) for part in parts)

    def for_checking(self, iteration: int) -> TokenBatch:
        """One of the iteration's micro-batches, the same on every replica."""
        samples = self._launch.data.phase(iteration).samples(iteration)
        size = self._launch.micro_size(iteration)
        return self._own(self._batch(self._samples.train(samples[:size])), self._launch.tiles(iteration))

    def _own(self, batch: TokenBatch, tiles: int, whole: bool = False) -> TokenBatch:
        return own_share(batch, self._launch, self._mesh, tiles, whole).to(self._mesh.device)

    def _ahead(self, tasks: Iterable[Callable[[], Work]]) -> Iterator[Work]:
        with self._mesh.helper_thread() as thread:
            current = None
            for task in tasks:
                following = thread.submit(task)
                if current:
                    yield current.result()
                current = following
            if current:
                yield current.result()

    def _work(
        self,
        read: Callable[[list[int]], Rows],
        samples: range,
        iteration: int,
        micro_size: int | None = None,
        costs_of: Callable[[range], list[int]] | None = None,
        whole: bool = False,
    ) -> Work:
        launch = self._launch
        batches = []
        lengths = []
        by_source = Counter[str | None]()
        places = list[tuple[str, int, int]]()
        shares = replica_micro_batches(
            launch, self._mesh.replica, len(samples), micro_size or launch.micro_size(iteration), costs_of
        )
        own = read([samples[row] for share in shares for row in share])  # at once, since a store is slow to answer
        for start, stop in itertools.pairwise(itertools.accumulate(map(len, shares), initial=0)):
            rows = own.part(start, stop)
            batches.append(self._batch(rows))
            for name, place, row, labels in zip(rows.names, rows.samples, rows.documents, rows.labels, strict=True):
                lengths += [document.length for document in row]
                by_source[name] += sum(document.length for document in row)
                places.append((*place, len(row) // 2 if launch.objective.pairs else int((labels != IGNORE).sum())))
        trained = sum(len(batch.trained) for batch in batches)
        shared = sum(sum(batch.lengths) - len(batch.tokens) for batch in batches)
        batches = [self._own(batch, launch.tiles(iteration, micro_size), whole) for batch in batches]
        return Work(batches, sum(lengths), trained, launch.config.flops(lengths, trained, shared), by_source, places)

    def _batch(self, rows: Rows) -> TokenBatch:
        input_ids, labels, position_ids = map(torch.from_numpy, (rows.input_ids, rows.labels, rows.position_ids))
        sources = [self._numbers[name] if name else -1 for name in rows.names]
        filled = torch.tensor([row[-1].start + row[-1].length for row in rows.documents], dtype=torch.int64)
        is_real = torch.arange(labels.shape[1]) < filled[:, None]
        scores = [found for sample in rows.samples if (found := self.reference(*sample)) is not None]
        reference = torch.from_numpy(np.concatenate(scores)) if scores and len(scores) == len(rows.samples) else None
        return build_batch(
            input_ids,
            labels,
            position_ids,
            samples=torch.arange(len(labels))[:, None].where(is_real, PADDING),
            sources=torch.tensor(sources, dtype=torch.int64)[:, None],
            fields=self._fields(rows),
            multiple=self._launch.token_multiple,
            pairs=self._launch.objective.pairs,
            short_length=self._launch.config.architecture.short_length,
            reference=reference,
        )

    def _fields(self, rows: Rows) -> dict[str, Tensor]:
        if not self._mesh.is_last_stage:
            return {}
        if not self._launch.distilling:
            trained = rows.labels != IGNORE
            columns = enumerate(self._launch.data.fields)
            return {name: torch.from_numpy(rows.numbers[..., column][trained]) for column, name in columns}
        ids, log_probs = map(torch.from_numpy, self._launch.distilling.scores.of(rows.samples))
        return {REFERENCE_TOP_IDS: ids, REFERENCE_TOP_LOGPROBS: log_probs}
