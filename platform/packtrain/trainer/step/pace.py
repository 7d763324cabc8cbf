"""Measuring how fast each replica computes, so that the slower ones can be dealt fewer rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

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
        self._pace = 0.0
        self._microseconds = 0

    @property
    def speeds(self) -> Speeds:
        return self._estimate.speeds

    def terms(self) -> list[float]:
        """Return this rank's contribution to the iteration's sum."""
        if self._replicas == 1:
            return []
        paces = [0.0] * len(self._replica_of)
        paces[self._rank] = self._pace
        return [self._microseconds, *paces]

    def add(self, sums: Sequence[float], record: RankRecord) -> RankRecord:
        """Take in the summed terms and the record of an iteration. Return the record with any unequal speeds."""
        if self._replicas == 1:
            return record
        microseconds, *by_rank = sums
        by_replica = [0.0] * self._replicas
        for replica, pace in zip(self._replica_of, by_rank, strict=True):
            by_replica[replica] = max(by_replica[replica], pace)  # a replica's ranks wait for the slowest of them
        self._estimate.add(by_replica, microseconds / 1e6 / len(by_rank))
        if not self._is_first:  # the first iteration also compiles and allocates
            self._measure(record)
        self._is_first = False
        return replace(record, shared=record.shared | {REPLICA_SPEEDS: list(self.speeds)}) if self.speeds else record

    def _measure(self, record: RankRecord) -> None:
        compute_ms = record.timer_ms["compute"]
        milliseconds, flops = compute_ms, record.flops
        if self._times_products_only:
            milliseconds, flops = record.matmul_ms, record.matmul_flops
        self._pace = milliseconds / flops if flops and record.tokens else 0.0
        self._microseconds = round(1000 * compute_ms)
