"""A replica's rows of each global batch, read ahead of the iteration that needs them."""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from packtrain.data.order.plan import Needed
from packtrain.data.order.samples import Rows, Samples
from packtrain.data.steps.rows import StepRows
from packtrain.layout.dealing import micro_batches_by_cost, micro_batches_by_speed, row_cost, rows_differ_in_cost
from packtrain.layout.ranks import accumulation, dealt_micro_batches, micro_batches
from packtrain.layout.replica_speeds import Speeds
from packtrain.model.reward_head import is_a_reward_model
from packtrain.node.calls import Mismatched
from packtrain.node.dealing import mismatched_answers
from packtrain.node.launch import LayoutPlan, RankSpec, RunSpec
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.scoring.scores import with_scores
from packtrain.trainer.serving.batches import batch_of
from packtrain_models.batch import PADDING, TokenBatch
from packtrain_models.batch_builder import build_batch
from packtrain_models.batch_forest import share_prefixes
from packtrain_models.batch_shares import share_of
from packtrain_models.config import IGNORE
from packtrain_models.context.cutting import Cutting
from packtrain_models.devices.sizes import DEVICES
from packtrain_models.layers.dropout import with_dropout_keys


@dataclass(frozen=True)
class Work:
    """Holds this rank's shares of one replica's micro-batches of a step, with the replica's counts."""

    batches: list[TokenBatch]  # none for an iteration that `data.skip` passes over
    tokens: int = 0
    trained_tokens: int = 0
    flops: int = 0
    shared_tokens: int = 0  # those of `tokens` that lie in a prefix which another document computes
    source_tokens: Mapping[str | None, int] = field(default_factory=dict)  # by the source's name
    score_rows: Mapping[int, int] = field(default_factory=dict)  # by sample, in order: its pairs or its trained tokens
    global_size: int | None = None  # the rows of all replicas, where the recipe does not decide that
    mismatched: Mismatched[TokenBatch] | None = None  # for an objective that estimates the KL divergence
    estimated_kl: float = 0.0  # once those have been scored

    @classmethod
    def of(
        cls,
        batches: Sequence[TokenBatch],
        local_shares: list[TokenBatch],
        lengths: list[int],
        run: RunSpec,
        global_size: int | None = None,
    ) -> Work:
        """Count the replica's micro-batches, whose documents have these `lengths`, and keep this rank's shares."""
        trained = sum(len(batch.trained) for batch in batches)
        shared = [length for share in local_shares if share.prefixes for length in share.prefixes.lengths]
        flops = run.config.flops(lengths, 0 if is_a_reward_model(run.config) else trained, shared)
        return cls(local_shares, sum(lengths), trained, flops, sum(shared), global_size=global_size)


def replica_micro_batches(
    plan: LayoutPlan,
    replica: int,
    global_size: int,
    micro_size: int,
    costs_of: Callable[[range], list[int]] | None = None,
) -> Sequence[Sequence[int]]:
    """Return the rows of each of a replica's micro-batches, dealt in order or by the costs that `costs_of` gives.

    Empty micro-batches are left out, unless the replicas run in lockstep. An expert's gradient has terms from all
    replicas that share experts, so an exact run deals to those as to one.
    """
    layout = plan.layout
    exact = plan.run.recipe.train.exact
    together = layout.expert if exact else 1
    dealt = global_size, layout.data // together, replica // together, micro_size * together
    shares: Sequence[Sequence[int]]
    if costs_of:
        shares = micro_batches_by_cost(*dealt, exact, costs_of)
    else:
        shares = (dealt_micro_batches if exact else micro_batches)(*dealt)
    shares = [share[replica % together * micro_size :][:micro_size] for share in shares]
    if plan.in_lockstep:
        return shares
    return [share for share in shares if share] or shares[:1]


def _micro_batches_by_speed(
    plan: LayoutPlan,
    replica: int,
    global_size: int,
    iteration: int,
    speeds: Speeds,
    costs_of: Callable[[range], list[int]] | None,
) -> list[list[int]] | None:
    """Return the rows of each of a replica's micro-batches, or None if the replicas are to get equal shares."""
    stages = plan.layout.pipeline
    micro_size = plan.micro_size(iteration)
    # More micro-batches would fill the pipeline further, and so need more memory than was planned.
    fills_the_pipeline = accumulation(global_size, plan.layout.data, micro_size) >= stages
    if not speeds or (stages > 1 and not fills_the_pipeline):
        return None
    exact = plan.run.recipe.train.exact
    return micro_batches_by_speed(global_size, speeds, replica, micro_size, stages, exact, plan.in_lockstep, costs_of)


def local_share(
    batch: TokenBatch,
    plan: LayoutPlan,
    mesh: Mesh,
    iteration: int,
    keeps_full_batch: bool = False,
    micro_size: int | None = None,
    trains: bool = False,
) -> TokenBatch:
    """Return what this rank computes of its replica's micro-batch: its share of the tokens, with prefixes merged.

    `micro_size` is by default that of the iteration. Only a micro-batch that `trains` gets LoRA's dropout.
    """
    config = plan.run.config
    if trains and config.lora_dropout:
        batch = with_dropout_keys(batch, plan.run.recipe.seed, iteration)
    batch = share_prefixes(batch, config.prefix_limit, plan.token_multiple, plan.room(iteration, micro_size))
    tiles = plan.tiles(iteration, micro_size)
    if mesh.context.size == 1 and tiles == 1:
        return batch
    depths = batch.prefixes.depths if batch.prefixes else ()
    cutting = Cutting(batch.lengths, mesh.context.size, tiles, config.windows, depths)
    keys_at_once = DEVICES[plan.run.device].keys_at_once
    keeps_full_batch = keeps_full_batch or objective_reads_full_batch(plan.run)
    return share_of(batch, cutting, mesh.context.index, plan.token_multiple, keys_at_once, keeps_full_batch)


def local_mismatched(
    rows: Mismatched[StepRows], plan: LayoutPlan, mesh: Mesh, iteration: int
) -> Mismatched[TokenBatch]:
    """Return this rank's shares of its replica's mismatched answers, on the device."""
    shares = (local_share(batch_of(each, plan), plan, mesh, iteration, keeps_full_batch=True) for each in rows.batches)
    return Mismatched([share.to(mesh.device) for share in shares], rows.count)


def objective_reads_full_batch(run: RunSpec) -> bool:
    """Return whether each context-parallel rank gives the objective the whole micro-batch, and not only its share."""
    return not run.recipe.objective.takes_one_pass


class Feed:
    """Reads the corpus for one rank. It builds micro-batches on a helper thread, and adds any stored scores.

    `speeds` returns the replicas' speeds. It is called on the caller's thread when a step's reading is begun, which is
    at the same point of the run on every rank.
    """

    def __init__(self, plan: LayoutPlan, spec: RankSpec, mesh: Mesh, speeds: Callable[[], Speeds] = tuple) -> None:
        self._speeds = speeds
        self._plan = plan
        self._mesh = mesh
        self._samples = Samples(plan.run.data, spec.tokens_root)
        self._numbers = {name: number for number, name in enumerate(plan.run.data.names)}

    def training(self, last_iteration: int) -> Iterator[Work]:
        """Yield this replica's work for each iteration after `last_iteration`."""
        iterations = range(last_iteration + 1, self._plan.run.last_iteration + 1)
        return self._prefetched(
            functools.partial(self._training, iteration, self._speeds()) for iteration in iterations
        )

    def _training(self, iteration: int, speeds: Speeds) -> Work:
        if self._plan.run.recipe.data.skips(iteration):
            return Work([])
        phase = self._plan.run.data.phase(iteration)
        config = self._plan.run.config
        samples = phase.samples(iteration)

        def costs_of(rows: range) -> list[int]:
            return [row_cost(config, *outline) for outline in self._samples.outlines(samples[rows.start : rows.stop])]

        by_cost = rows_differ_in_cost(config, phase.seq_len)
        return self._work(
            self._samples.train, samples, iteration, costs_of=costs_of if by_cost else None, speeds=speeds, trains=True
        )

    def validation(self, iteration: int) -> Iterator[Work]:
        """Yield this replica's work for each global batch of the validation samples of this iteration's phase."""
        phase = self._plan.run.data.phase(iteration)
        size = phase.global_size
        samples = range(phase.validation_samples)
        read = functools.partial(self._samples.validation, phase=phase)
        parts = (samples[at : at + size] for at in samples[::size])
        work = functools.partial(self._work, read, iteration=iteration, speeds=self._speeds())
        return self._prefetched(functools.partial(work, part) for part in parts)

    def for_scoring(self, needed: Needed) -> Iterator[Work]:
        """Yield this replica's work for each global batch of the samples that the scorer has yet to score."""
        size = needed.phase.global_size
        samples = range(len(needed.samples))
        read = functools.partial(self._samples.of_packing, needed)
        parts = (samples[at : at + size] for at in samples[::size])
        # Which samples are missing depends on the faults, so an exact run scores each by itself.
        micro_size = 1 if self._plan.run.recipe.train.exact else None
        work = functools.partial(self._work, read, iteration=needed.phase.start, micro_size=micro_size, to_score=True)
        return self._prefetched(functools.partial(work, part) for part in parts)

    def for_checking(self, iteration: int) -> TokenBatch:
        """Return one of the iteration's micro-batches, which is the same on every replica."""
        samples = self._plan.run.data.phase(iteration).samples(iteration)
        size = self._plan.micro_size(iteration)
        batch = self._scored_batch(self._samples.train(samples[:size]))
        return local_share(batch, self._plan, self._mesh, iteration, trains=True).to(self._mesh.device)

    def _prefetched(self, tasks: Iterable[Callable[[], Work]]) -> Iterator[Work]:
        """Yield each task's result, while the helper thread already runs the next task."""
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
        to_score: bool = False,
        speeds: Speeds = (),
        trains: bool = False,
    ) -> Work:
        """Read this replica's share of one global batch of `samples`, and build its micro-batches on the device."""
        plan = self._plan
        batches = []
        lengths = []
        by_source = Counter[str | None]()
        score_rows = {}
        dealt = plan, self._mesh.replica, len(samples)
        by_speed = _micro_batches_by_speed(*dealt, iteration, speeds, costs_of)
        shares = by_speed or replica_micro_batches(*dealt, micro_size or plan.micro_size(iteration), costs_of)
        # All rows are read at once, since a store is slow to answer.
        replica_rows = read([samples[row] for share in shares for row in share])
        for start, stop in itertools.pairwise(itertools.accumulate(map(len, shares), initial=0)):
            rows = replica_rows.part(start, stop)
            batches.append(self._batch(rows) if to_score else self._scored_batch(rows))
            by_row = zip(rows.names, rows.samples, rows.documents, rows.labels, strict=True)
            for name, (_, sample), row, labels in by_row:
                lengths += [document.length for document in row]
                by_source[name] += sum(document.length for document in row)
                score_rows[sample] = len(row) // 2 if plan.run.objective.pairs else int((labels != IGNORE).sum())
        mesh = self._mesh
        local_shares = [
            local_share(each, plan, mesh, iteration, to_score, micro_size, trains).to(mesh.device) for each in batches
        ]
        work = Work.of(batches, local_shares, lengths, plan.run)
        if plan.run.objective.estimates_kl and not to_score:  # each prompt needs another's answer, from any replica
            other = mismatched_answers(StepRows.of_samples(read(list(samples))), plan, iteration)
            if other:
                work = replace(work, mismatched=local_mismatched(other[mesh.replica], plan, mesh, iteration))
        return replace(work, source_tokens=by_source, score_rows=score_rows)

    def _scored_batch(self, rows: Rows) -> TokenBatch:
        """Return the micro-batch with the stored results of the objective's scorer, which only the last stage reads."""
        batch = self._batch(rows)
        if (scoring := self._plan.scoring) and self._mesh.is_last_stage:
            return with_scores(batch, torch.from_numpy(scoring.store.read(rows.samples)))
        return batch

    def _batch(self, rows: Rows) -> TokenBatch:
        input_ids, labels, position_ids = map(torch.from_numpy, (rows.input_ids, rows.labels, rows.position_ids))
        sources = [self._numbers[name] if name else -1 for name in rows.names]
        filled = torch.tensor([row[-1].start + row[-1].length for row in rows.documents], dtype=torch.int64)
        is_real = torch.arange(labels.shape[1]) < filled[:, None]
        return build_batch(
            input_ids,
            labels,
            position_ids,
            samples=torch.arange(len(labels))[:, None].where(is_real, PADDING),
            sources=torch.tensor(sources, dtype=torch.int64)[:, None],
            fields=self._fields(rows),
            multiple=self._plan.token_multiple,
            pairs=self._plan.run.objective.pairs,
            trains_prompts=self._plan.run.objective.trains_prompts,
        )

    def _fields(self, rows: Rows) -> dict[str, Tensor]:
        if not self._mesh.is_last_stage:
            return {}
        trained = rows.labels != IGNORE
        columns = enumerate(self._plan.run.data.fields)
        return {name: torch.from_numpy(rows.numbers[..., column][trained]) for column, name in columns}
