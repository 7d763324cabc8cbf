"""What exact mode can tell of a run as it goes: its state's digest, and whether all replicas compute alike."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from packtrain.checkpoint.digest import keys_of, whole_digest
from packtrain.layout.ranks import Layout
from packtrain.node.link import Miscomputed
from packtrain.trainer.communication.mesh import Mesh
from packtrain.trainer.engine.engine import Engine
from packtrain.trainer.exact.gradients import ExactGradients
from packtrain.trainer.saving.rank_state import StateView
from packtrain.trainer.step.pipeline import PipelineStage
from packtrain_models.batch import TokenBatch


def state_digest(views: Sequence[StateView], mesh: Mesh) -> str:
    """Return the digest of the live state, which equals that of its checkpoint."""
    terms = []
    for (name, box), tensors in views:
        for kind, values in tensors.items():
            keys = torch.from_numpy(np.concatenate(keys_of(name, kind, box)))
            rows, columns = (keys if values.is_cpu else mesh.to_device(keys)).split(box.shape)
            terms.append(((values.view(torch.int32) * columns).sum(1) * rows).sum())
    local_sum = torch.stack(terms).sum() if terms else torch.zeros((), dtype=torch.int64)
    local_sum = mesh.to_device(local_sum) if local_sum.is_cpu else local_sum  # with offload the state is on the host
    return whole_digest(mesh.sum_(local_sum[None]).cpu().tolist())


def check_interval(budget: float, micro_batches: int, stages: int) -> int:
    """Return the iterations between two checks. A check adds one micro-batch to a replica's, in an empty pipeline."""
    return math.ceil(stages / (budget * (micro_batches + stages - 1)))


class Fingerprints(NamedTuple):
    """Holds a rank's fingerprints of the micro-batch that all replicas computed."""

    outputs: int
    gradients: int
    node: str


def cross_check(engine: Engine, stage: PipelineStage, batch: TokenBatch, scale: float, node: str, agreed: int) -> None:
    """Compute one micro-batch on every replica, and raise `Miscomputed` if their results differ.

    Every replica takes part, since those that did not would only wait for the others.
    """
    mesh = engine.mesh
    gradients = engine.gradients
    assert isinstance(gradients, ExactGradients)
    with gradients.fingerprinting() as fingerprints:
        stage.train(engine, [batch], scale)
    table = fingerprints.new_zeros(mesh.layout.world_size, 3)
    table[mesh.rank, :2] = fingerprints
    table[mesh.rank, 2].fill_(int.from_bytes(node[:8].encode()))
    rows = mesh.sum_(table).cpu().tolist()
    answers = [Fingerprints(a, b, name.to_bytes(8).lstrip(b"\0").decode()) for a, b, name in rows]
    if found := judge(answers, mesh.layout):
        raise Miscomputed(*found, agreed)


def judge(answers: Sequence[Fingerprints], layout: Layout) -> tuple[str, int | None] | None:
    """Return None if the replicas agree. Otherwise return the problem, and the faulty rank if that can be told.

    A wrong output spoils the later stages, and a wrong gradient the earlier ones, so the search goes in that order.
    Only ranks that hold the same experts compute alike, and a wrong one spoils all that it exchanges anything with.
    """
    peers = layout.groups_along("expert_data")
    outputs_forwards = [("outputs", ranks) for ranks in peers]
    gradients_backwards = [("gradients", ranks) for ranks in reversed(peers)]
    for field, ranks in (*outputs_forwards, *gradients_backwards):
        sides = defaultdict[object, list[int]](list)
        for rank in ranks:
            sides[getattr(answers[rank], field)].append(rank)
        if len(sides) == 1:
            continue
        # The replicas of one node may share its fault, so they have one vote, unless they are all that there is.
        is_one_node = len({answers[rank].node for rank in ranks}) == 1
        votes = [(len(side if is_one_node else {answers[rank].node for rank in side}), side) for side in sides.values()]
        (most, right), (fewer, other), *_ = sorted(votes, reverse=True)
        if most > fewer:
            exchanging = next(group for group in layout.groups_along("expert", "context") if other[0] in group)
            if len(nodes := sorted({answers[rank].node for rank in exchanging})) > 1:
                return (
                    f"one of the nodes {', '.join(nodes)} computed a micro-batch otherwise than the other replicas",
                    None,
                )
            return f"node {answers[other[0]].node} computed a micro-batch otherwise than the other replicas", other[0]
        first, second = (f"rank {side[0]} on node {answers[side[0]].node}" for side in sorted((right, other)))
        return f"{first} and {second} computed one micro-batch differently, and no third decides between them", None
    return None
