"""The most that a stage's blocks and their gradient buckets hold at once, from a walk through one backward pass."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from packtrain.layout.buckets import plan_buckets
from packtrain_models.activations.profile import BlockProfile, Bytes, peaks_of
from packtrain_models.placement import DENSE_HOLDERS, HolderAxes


class BucketCosts(NamedTuple):
    """What a bucket's gradient takes for a while, beside the sums that last through the iteration.

    From ZeRO-2 on, and in exact mode, its buffer exists only from the first product until it has been sent.
    """

    limit: int  # the elements of a bucket, unless one matrix has more
    scattered: frozenset[HolderAxes]  # the holders over which each micro-batch's gradients are reduced
    exact: bool
    converted_at_once: int  # the elements that exact mode turns into integers at a time, where it adds to a lasting sum
    # The holders whose gradients come in several terms in one pass, as from tiles or from the senders to an expert.
    in_terms: frozenset[HolderAxes] = frozenset()

    def filling(self, size: int, holders: HolderAxes = DENSE_HOLDERS, in_terms: bool = False) -> int:
        """Return the bytes while a pass fills the bucket. From the second term on, exact mode has its integers too."""
        has_integers = self.exact and holders in self.scattered and (in_terms or holders in self.in_terms)
        return (4 + 8 * has_integers) * size if self.exact or holders in self.scattered else 0

    def closing(self, size: int, holders: HolderAxes = DENSE_HOLDERS) -> int:
        """Return the bytes at the bucket's end, when exact mode also has it in 64-bit integers."""
        converted = 0 if holders in self.scattered else min(size, self.converted_at_once)
        return self.filling(size, holders, in_terms=True) + 8 * converted * self.exact

    def sending(self, size: int, holders: HolderAxes = DENSE_HOLDERS) -> int:
        return (8 if self.exact else 4) * size if holders in self.scattered else 0


class BlocksMemory(NamedTuple):
    """One micro-batch's passes through the blocks of a stage."""

    kept: float  # bytes for each token, between the passes
    deferred: float  # bytes for each token, of the factors that wait after the backward pass
    moments: Sequence[tuple[Bytes, int]]  # the activations and the buckets' bytes, wherever their sum may be the most
    # The same for the two blocks that the forward pass ends with, and the one that the backward pass ends with.
    last_forward: Sequence[tuple[Bytes, int]]
    last_backward: Sequence[tuple[Bytes, int]]
    last_sent: int  # the bytes that are still being sent after the pass
    buckets: set[tuple[int, HolderAxes]]  # the elements and the holders of each
    largest_deferred_bucket: int


def walk_through(
    blocks: Sequence[BlockProfile], costs: BucketCosts, sent: int, offloads: bool, defers: bool
) -> BlocksMemory:
    """`sent` is the bytes of the output layer's bucket, which is on its way as the blocks' backward pass begins."""
    parameters = [parameter for block in blocks for parameter in block.parameters]
    planned = [bucket for bucket in plan_buckets(parameters, costs.limit) if not parameters[bucket[0]].kind.is_a_vector]
    kinds = [parameters[bucket[0]].kind for bucket in planned]
    sizes = [
        (sum(parameters[n].size for n in bucket), kind.holder_axes) for bucket, kind in zip(planned, kinds, strict=True)
    ]
    waits = [defers and kind.deferrable for kind in kinds]
    # The engine sends the buckets from the last to the first, each once it and all later ones are complete.
    unsent = [number for number in range(len(planned)) if not waits[number] and costs.filling(*sizes[number])]
    incomplete = {number: set(planned[number]) for number in unsent}
    bucket_of = {index: number for number in unsent for index in planned[number]}
    filling: dict[int, int] = {}

    kept = [block.kept for block in blocks]
    # With offloading, the device has only the input of the block before, which is on its way back.
    before = [0, *(kept if offloads else itertools.accumulate(kept))]
    first_indices = [0, *itertools.accumulate(len(block.parameters) for block in blocks)]
    forward: list[list[tuple[Bytes, int]]] = []  # each block's moments, from the last block to the first
    backward: list[list[tuple[Bytes, int]]] = []
    deferred = 0.0
    for number, block in reversed(list(enumerate(blocks))):
        forward.append([(peak + Bytes(before[number]), 0) for peak in block.forward])
        backward.append(moments := [])
        others = Bytes(before[number] + deferred)
        for step in block.backward:
            for index in step.begun:
                if (bucket := bucket_of.get(first_indices[number] + index)) in incomplete:
                    filling[bucket] = costs.filling(*sizes[bucket])
            moments += [(peak + others, sum(filling.values()) + sent) for peak in step.peaks]
            for index in step.completed:
                if (bucket := bucket_of.get(first_indices[number] + index)) in incomplete:
                    incomplete[bucket].discard(first_indices[number] + index)
            while unsent and not incomplete[unsent[-1]]:
                del incomplete[bucket := unsent.pop()]
                filling.pop(bucket, None)
                sending = costs.sending(*sizes[bucket])
                closing = costs.closing(*sizes[bucket]) + (0 if sending else sent)
                moments.append((step.left + others, sum(filling.values()) + closing))
                sent = sending or (sent if costs.exact else 0)
        deferred += block.deferred if defers else 0
    return BlocksMemory(
        kept=before[-1],
        deferred=deferred,
        moments=_fullest([*forward, *backward]),
        last_forward=_fullest(forward[:2]),
        last_backward=_fullest(backward[-1:]),
        last_sent=sent,
        buckets=set(sizes),
        largest_deferred_bucket=max((size for (size, _), late in zip(sizes, waits, strict=True) if late), default=0),
    )


def _fullest(by_block: Sequence[Sequence[tuple[Bytes, int]]]) -> list[tuple[Bytes, int]]:
    """Return those of the moments that are the fullest for some number of tokens."""
    totals = {peak + Bytes(0, buckets): (peak, buckets) for moments in by_block for peak, buckets in moments}
    return [totals[total] for total in peaks_of(totals)]
