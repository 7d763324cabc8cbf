"""The known designs of context parallelism, on seeded mixtures of document lengths at Llama 3.1 8B's heads.

    python -m benchmarks.context_designs

It counts what a rank receives in one layer's forward pass, and the pairs of a query and a key that the busiest rank
computes. Packtrain's come from its own routes. The others' follow from their definitions: gathering and the ring cut
the whole sample into two stretches for each rank, as Megatron and Llama 3 do.
"""

import itertools

import numpy as np
import torch

from packtrain_models.context.cutting import Cutting
from packtrain_models.context.routes import Routes

HEADS, KV_HEADS, HEAD_BYTES, SEQ_LEN = 32, 8, 256, 1 << 17


def mixture(seed, seq_len=SEQ_LEN):
    """From one document to thousands, with a heavy tail."""
    draw = np.random.default_rng(seed)
    median, width = draw.choice([100, 1000, seq_len / 16, seq_len]), draw.choice([0.3, 1, 2])
    ends = np.cumsum(np.ceil(draw.lognormal(np.log(median), width, seq_len // 16)))
    return np.diff([0, *ends[ends < seq_len], seq_len]).astype(int).tolist()


def work_by_rank(cutting, lengths, window=None):
    keys = np.concatenate([np.arange(1, each + 1) for each in lengths])
    return np.bincount(cutting.owners, np.minimum(keys, window or keys), cutting.ranks)


def ours(lengths, ranks):
    cutting, received = Cutting(lengths, ranks, 1), []
    for rank in range(ranks):
        incoming = Routes(cutting, rank, SEQ_LEN).of(0, None, torch.device("cpu")).near.incoming
        received.append(sum(incoming) - incoming[rank])
    work = work_by_rank(cutting, lengths)
    return max(received) * 2 * KV_HEADS * HEAD_BYTES, work.max() / work.mean()


def over_heads(lengths, ranks):
    if ranks > HEADS:
        return None
    heads, kv_heads = -(-HEADS // ranks), -(-KV_HEADS // ranks)
    return SEQ_LEN * (1 - 1 / ranks) * 2 * (heads + kv_heads) * HEAD_BYTES, heads * ranks / HEADS


def _pairs_between_ranks(lengths, ranks):
    """[the queries' rank, the keys' rank]"""
    edges = SEQ_LEN * np.arange(2 * ranks + 1) // (2 * ranks)
    bounds = np.cumsum([0, *lengths])
    inside = np.diff(np.clip(bounds[None], edges[:-1, None], edges[1:, None])).astype(float)  # [stretch, document]
    pairs = np.tril(inside @ inside.T, -1) + np.diag((inside * (inside + 1) / 2).sum(1))
    owner = np.eye(ranks)[[*range(ranks), *reversed(range(ranks))]]
    return owner.T @ pairs @ owner


def gathering(lengths, ranks):
    work = _pairs_between_ranks(lengths, ranks).sum(1)
    return SEQ_LEN * (1 - 1 / ranks) * 2 * KV_HEADS * HEAD_BYTES, work.max() / work.mean()


def ring(lengths, ranks):
    """Each step waits for its busiest rank."""
    pairs = _pairs_between_ranks(lengths, ranks)
    steps = sum(np.roll(pairs, step, 1).diagonal().max() for step in range(ranks))
    return gathering(lengths, ranks)[0], steps * ranks / pairs.sum()


def main():
    print("| ranks | design | received, MiB: mean | busiest rank's work: mean | worst |\n|---|---|---|---|---|")
    for ranks, design in itertools.product((5, 8, 64), (over_heads, gathering, ring, ours)):
        if design([SEQ_LEN], ranks) is None:
            print(f"| {ranks} | {design.__name__} | impossible | | |")
            continue
        received, work = np.array([design(mixture(seed), ranks) for seed in range(100 if ranks < 64 else 20)]).T
        print(f"| {ranks} | {design.__name__} | {received.mean() / 2**20:.0f} | {work.mean():.3f} | {work.max():.3f} |")


if __name__ == "__main__":
    main()
