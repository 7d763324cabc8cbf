"""Measuring how fast each replica computes, so that the slower ones can be dealt fewer rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from packtrain.layout.replica_speeds import SpeedEstimate, Speeds
from packtrain.metrics.fields import REPLICA_SPEEDS
from packtrain.metrics.records import RankRecord
from packtrain.node.launch import LayoutPlan


class PaceMeter:
    """Shares this rank's pace with all others, and keeps the estimate of the replicas' speeds that they agree on.

    An iteration's pace travels in the next iteration's sum over all ranks. Each rank fills a place of its own there and
    leaves zeros in the others, so every rank gets the same bits.
    """

    def __init__(self, plan: LayoutPlan, rank: int) -> None:
        layout = plan.layout
        self._rank = rank
        self._replica_of = [layout.place_of(each)["data"].rank for each in range(layout.world_size)]
        self._replicas = layout.data
        # ZeRO-3's gathers count as computing, and so do other replicas' tokens in this rank's experts.
        self._times_products_only = plan.run.recipe.parallel.zero == 3 or layout.expert > 1
        self._estimate = SpeedEstimate()
        self._is_first = True
        self._pace = self._milliseconds = 0.0
        self._microseconds = 0

    @property
    def speeds(self) -> Speeds:
        return self._estimate.speeds

    def terms(self) -> list[float]:
        """Return this rank's contribution to the iteration's sum."""
        if self._replicas == 1:
            return []
        by_rank = np.zeros((len(self._replica_of), 2))
        by_rank[self._rank] = self._pace, self._milliseconds
        return [self._microseconds, *by_rank.ravel().tolist()]

    def add(self, sums: Sequence[float], record: RankRecord) -> RankRecord:
        """Take in the summed terms and the record of an iteration. Return the record with any unequal speeds."""
        if self._replicas == 1:
            return record
        microseconds, *by_rank = sums
        by_replica = np.zeros((self._replicas, 2))
        np.maximum.at(by_replica, self._replica_of, np.reshape(by_rank, (-1, 2)))  # its ranks wait for their slowest
        paces, durations = by_replica.T.tolist()
        self._estimate.add(paces, durations, microseconds / 1e6 / len(self._replica_of))
        if not self._is_first:  # the first iteration also compiles and allocates
            self._measure(record)
        self._is_first = False
        return replace(record, shared=record.shared | {REPLICA_SPEEDS: list(self.speeds)}) if self.speeds else record

    def _measure(self, record: RankRecord) -> None:
        compute_ms = record.timer_ms["compute"]
        milliseconds, flops = compute_ms, record.flops
        if self._times_products_only:
            milliseconds, flops = record.matmul_ms, record.matmul_flops
        self._pace, self._milliseconds = (milliseconds / flops, milliseconds) if flops and record.tokens else (0.0, 0.0)
        self._microseconds = round(1000 * compute_ms)
