"""Tokens/s and peak memory of `packtrain train` beside its peers: same cores, weights, batches and precision.

    python -m benchmarks.throughput [CASE...] [--rounds 2]

Each peer first tries its micro-batch sizes and then compiled layers, and keeps its fastest setting. Then Packtrain
and the peers take turns. A first iteration is never timed. Every iteration that both ran must have the same loss.
"""

import argparse
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.workload import SEQ_LEN, packtrain_train, spread, workload
from packtrain.data.samples import Samples
from packtrain.metrics.records import PHASES
from packtrain.sdk.data import prepare

PEERS = {
    "zero1": "Transformers + DeepSpeed ZeRO-1",
    "zero3": "Transformers + DeepSpeed ZeRO-3",
    "fsdp2": "Transformers + FSDP2",
    "tp": "Transformers + torch TP",
}
# Packtrain's layout, its peers, and the workload.
CASES = {
    "dp2-zero1": ({"data": 2}, ["zero1"], {}),
    "dp2-zero3": ({"data": 2, "zero": 3}, ["zero3", "fsdp2"], {}),
    "tp2": ({"tensor": 2}, ["tp"], {}),
    "packed": ({"data": 2}, ["zero1"], {"packed": True}),
    "smollm2": ({"data": 2}, ["zero1"], {"preset": "smollm2-135m", "global_size": 2}),
}
TIMED = 2  # iterations in a turn


class Peer(contextlib.ExitStack):
    def __init__(self, kind, recipe, batches):
        super().__init__()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            meeting = {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(probe.getsockname()[1]),
                "GLOO_SOCKET_IFNAME": "lo",
            }
        command = [
            sys.executable,
            "-m",
            "benchmarks.peer",
            kind,
            recipe.model.source,
            batches,
            recipe.optim.model_dump_json(),
        ]
        self.kind, self.size, self.losses, self.timed, self.ranks = kind, recipe.batch.global_size, [], [], []
        for rank in "01":
            # The allocator setting is the one that Packtrain gives its own ranks.
            settings = {
                "RANK": rank,
                "LOCAL_RANK": rank,
                "WORLD_SIZE": "2",
                "OMP_NUM_THREADS": "1",
                "THP_MEM_ALLOC_ENABLE": "1",
            }
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            self.ranks.append(
                self.enter_context(subprocess.Popen(command, env=os.environ | meeting | settings, **pipes))
            )
            self.callback(self.ranks[-1].kill)

    def iterate(self, micro, compiled):
        for rank in self.ranks:
            print(len(self.losses) + 1, micro, int(compiled), file=rank.stdin)
        answers = [json.loads(rank.stdout.readline()) for rank in self.ranks]
        self.losses.append(answers[0]["loss"])
        return self.size * SEQ_LEN / max(each["seconds"] for each in answers), max(each["memory"] for each in answers)

    def tune(self):
        self.iterate(1, False)
        speeds = {(micro, False): self.iterate(micro, False)[0] for micro in (1, 2, 4) if 2 * micro <= self.size}
        micro = max(speeds, key=speeds.get)[0]
        self.iterate(micro, True)
        speeds[micro, True] = self.iterate(micro, True)[0]
        self.best = max(speeds, key=speeds.get)
        print(
            f"{PEERS[self.kind]} by (micro, compiled): { {key: round(rate) for key, rate in speeds.items()} }",
            flush=True,
        )


def save_batches(recipe, scratch, iterations):
    data, size = prepare(recipe, on_cluster=False), recipe.batch.global_size
    rows = Samples(data.plan, data.root).train(range(iterations * size))
    arrays = {
        name: getattr(rows, name).reshape(iterations, size, -1) for name in ("input_ids", "labels", "position_ids")
    }
    np.savez(path := Path(scratch) / "batches.npz", **arrays)
    return path


def matmul_rate():
    """A core's sustained fp32 FLOP/s while both are busy."""
    code = (
        "import time, torch; a, b, out = torch.randn(1024, 512), torch.randn(512, 1024), torch.empty(1024, 1024)\n"
        "def seconds(): t = time.perf_counter(); torch.mm(a, b, out=out); return time.perf_counter() - t\n"
        "print(2**30 * 150 / sum([seconds() for _ in range(200)][25:175]))"
    )
    options = {"stdout": subprocess.PIPE, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
    cores = [subprocess.Popen([sys.executable, "-c", code], **options) for _ in range(2)]
    return statistics.mean(float(core.communicate()[0]) for core in cores)


def run_case(name, scratch, rounds):
    parallel, kinds, shape = CASES[name]
    recipe = workload(scratch, **shape).override({"parallel": parallel, "train.iterations": 1 + TIMED})
    batches, timed, lines = save_batches(recipe, scratch, 6 + rounds * TIMED), [], []
    with contextlib.ExitStack() as stack:
        peers, shares = [], []
        for kind in kinds:
            peers.append(stack.enter_context(Peer(kind, recipe, batches)))
            peers[-1].tune()
        for _ in range(rounds):
            rate = matmul_rate()
            records = packtrain_train(recipe, scratch)
            rate = (rate + matmul_rate()) / 2
            shares += [record["tflops_per_device"] * 1e12 / rate for record in records[1:]]
            timed += records[1:]
            for peer in peers:
                np.testing.assert_allclose([record["loss"] for record in records], peer.losses[: 1 + TIMED], rtol=1e-4)
                peer.timed += [peer.iterate(*peer.best) for _ in range(TIMED)]
    ours, memory = [record["tokens_per_s"] for record in timed], max(record["peak_memory_bytes"] for record in timed)
    mfu = statistics.median(shares)
    phases = {phase: round(statistics.median(record[f"{phase}_ms"] for record in timed)) for phase in PHASES}
    print(f"{name}, our milliseconds: {phases}")
    for peer in peers:
        theirs, their_memory = [rate for rate, _ in peer.timed], max(peak for _, peak in peer.timed)
        setting = f"micro {peer.best[0]}, {'compiled' if peer.best[1] else 'eager'}"
        lines.append(
            f"| {name} | {PEERS[peer.kind]} ({setting}) | {spread(ours)} | {spread(theirs)} | "
            f"{statistics.median(ours) / statistics.median(theirs):.2f}x | "
            f"{memory / 2**30:.2f} / {their_memory / 2**30:.2f} GiB = {memory / their_memory:.2f}x | {mfu:.0%} |"
        )
    print(*lines, sep="\n", flush=True)
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as scratch:
        lines = [line for name in options.cases or CASES for line in run_case(name, scratch, options.rounds)]
    print("\n| case | peer | our tokens/s | peer's | ratio | peak memory | of the matmul rate |\n" + "|---" * 7 + "|")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
