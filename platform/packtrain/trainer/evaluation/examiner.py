"""Putting questions to the model on the ranks that hold it, at any layout. Every rank gets all of the results."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from packtrain.checkpoint.export import ReadBox
from packtrain.data.tasks.questions import EncodedTask, Query
from packtrain.node.launch import LayoutPlan, RankSpec
from packtrain.node.link import Link
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.evaluation.generating import Answerer
from packtrain.trainer.step.feed import local_share, replica_micro_batches
from packtrain.trainer.step.pipeline import PipelineStage
from packtrain_models.batch import TokenBatch
from packtrain_models.batch_builder import build_batch
from packtrain_models.config import IGNORE
from packtrain_models.forest import sort_sequences
from packtrain_models.layers.output import Outputs
from packtrain_models.layers.statistics import CANDIDATES


class TaskScorer:
    """Scores the recipe's tasks and completes its prompts, in the micro-batches of this iteration's phase."""

    def __init__(self, plan: LayoutPlan, mesh: Mesh, stage: PipelineStage, iteration: int) -> None:
        self._plan = plan
        self._mesh = mesh
        self._stage = stage
        self._iteration = iteration

    def fields(
        self, spec: RankSpec, link: Link, trained: Callable[[], ReadBox], by_item: bool = False
    ) -> dict[str, Any]:
        """Return the tasks' and prompts' fields of the metrics record. The driver decodes the completions.

        `trained` returns a reader of the weights that train. With `by_item`, each task has its items' answers too.
        """
        run = self._plan.run
        questions = run.questions
        tasks = {}
        completions: list[list[int]] = []
        for task in questions.tasks:
            figures, chosen = task.results(self.scores(task))
            tasks[task.name] = figures | ({"chosen": chosen} if by_item else {})
        if questions.generated or questions.prompts:
            answerer = Answerer(run, spec, self._mesh, link, trained(), self._likeliest_tokens)
            generated, completions = answerer.results(by_item)
            tasks |= generated
        fields = {"tasks": tasks, "completions": [{"token_ids": ids} for ids in completions]}
        return {name: value for name, value in fields.items() if value}

    def scores(self, task: EncodedTask) -> np.ndarray:
        """Return [choices, 3] for `EncodedTask.results`.

        The columns are each choice's summed log-probability, its tokens, and how many of those were not the likeliest.
        """
        totals = np.zeros((task.ends[-1], 3))
        for number, scores in self._scored(task.queries):
            _, candidates, choices = task.queries[number]
            totals[choices, 0] = scores[:, 1 : 1 + len(choices)].sum(0)
            totals[choices, 1] = len(scores)
            totals[choices, 2] = (candidates != scores[:, :1]).sum(0)
        return self._sum_over_ranks(totals)

    def _likeliest_tokens(self, sequences: Sequence[Sequence[int]]) -> list[int]:
        """Return the likeliest token after each sequence, from a pass over all of its tokens."""
        no_candidates = np.zeros((1, 1), np.int32)
        likeliest = np.zeros(len(sequences))
        for number, scores in self._scored([Query(np.array(each), no_candidates) for each in sequences]):
            likeliest[number] = scores[0, 0]
        return self._sum_over_ranks(likeliest).astype(int).tolist()

    def _sum_over_ranks(self, local: np.ndarray) -> np.ndarray:
        mesh = self._mesh
        return np.reshape(mesh.clock.read(mesh.sum_(mesh.to_device(torch.from_numpy(local).flatten()))), local.shape)

    def _scored(self, queries: Sequence[Query]) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the number and the `Outputs.candidate_scores` of each of the replica's queries, on one of its ranks."""
        plan = self._plan
        mesh = self._mesh
        rows = _pack_queries(queries, plan.run.data.phase(self._iteration).seq_len, plan.run.config.prefix_limit)
        shares = replica_micro_batches(plan, mesh.replica, len(rows), plan.micro_size(self._iteration))
        numbers = [[number for row in share for number in rows[row]] for share in shares]
        width = max(query.candidates.shape[1] for query in queries)
        batches = (_batch([queries[number] for number in in_batch], width, plan.token_multiple) for in_batch in numbers)
        local = (local_share(batch, plan, mesh, self._iteration, True).to(mesh.device) for batch in batches)
        results = list(self._stage.forward(local, Outputs.candidate_scores))
        if mesh.reports_for_replica:
            scores = torch.cat(results).cpu().numpy()
            start = 0
            for number in (number for in_batch in numbers for number in in_batch):
                stop = start + len(queries[number].candidates)
                yield number, scores[start:stop]
                start = stop


def _pack_queries(queries: Sequence[Query], length: int, prefix_limit: int | None) -> list[list[int]]:
    """Group the queries' numbers so that each group computes up to `length` tokens.

    Queries that begin alike, as the choices of one question do, become neighbours and count their prefix once.
    """
    lengths = [len(query.tokens) for query in queries]
    sequences = sort_sequences(np.concatenate([query.tokens for query in queries]), lengths, prefix_limit)
    rows: list[list[int]] = []
    room = -1
    for number, shared in zip(*sequences, strict=True):
        room -= lengths[number] - shared
        if room < 0:
            rows.append([])
            room = length - lengths[number]
        rows[-1].append(number)
    return rows


def _batch(queries: Sequence[Query], width: int, multiple: int) -> TokenBatch:
    """Build a micro-batch of these queries, with each one's candidates padded to `width` columns."""
    rows = np.zeros((3, sum(len(query.tokens) for query in queries)), np.int64)
    candidates = [np.zeros((0, width), np.int64)]
    start = 0
    for tokens, ids, _ in queries:
        positions = np.arange(len(tokens))
        rows[:, start : start + len(tokens)] = (
            tokens,
            np.where(positions < len(tokens) - len(ids), IGNORE, 0),
            positions,
        )
        candidates.append(np.pad(ids, ((0, 0), (0, width - ids.shape[1]))))
        start += len(tokens)
    input_ids, labels, position_ids = torch.from_numpy(rows)[:, None]
    fields = {CANDIDATES: torch.from_numpy(np.concatenate(candidates))}
    return build_batch(input_ids, labels, position_ids, fields=fields, multiple=multiple)
