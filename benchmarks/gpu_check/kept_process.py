"""The check that a rank keeps its process, its CUDA context and its compiled kernels through changes of the layout."""

import contextlib
import os
import signal
import time

from benchmarks.gpu_check.bench import SMALL, relative
from packtrain.node.rank_process import DeviceSeat
from tests.support.kept_ranks import KeptRanks, assert_no_growth, footprint

ON_ONE_DEVICE = (
    {"parallel.zero": 1},
    {"parallel.zero": 3, "memory.recompute": "full"},
    {"parallel.zero": 2, "memory.offload": True, "memory.offload_activations": True},
)
ON_TWO_DEVICES = (
    {"parallel.data": 2, "parallel.zero": 3},
    {"parallel.tensor": 2},
    {"parallel.pipeline": 2},
    {"parallel.data": 2, "parallel.zero": 2},
)


def kept_process(bench):
    """Change the layout twice through every setting. With two devices, then kill one rank, and later stop one.

    NCCL refuses two ranks on one GPU, so one GPU shows only the changes of ZeRO stage and memory settings.
    """
    settings = {"train.iterations": 10_000, "checkpoint": {"every": 0, "snapshot_budget": 1}}
    recipe = bench.packed_recipe({"config": SMALL}).override(settings)
    os.makedirs(recipe.run.dir)
    devices = 2 if bench.device == "cpu" else min(len(bench.ranks.node["gpus"]), 2)
    layouts = [*ON_ONE_DEVICE, *(ON_TWO_DEVICES if devices == 2 else ())]
    bench.store(devices=devices)
    with contextlib.closing(KeptRanks(bench.ranks)) as ranks:
        seats = [DeviceSeat("cpu" if bench.device == "cpu" else f"cuda:{index}") for index in range(devices)]
        ranks.processes.warm_up(bench.ranks.server.address, seats)
        ranks.follow(lambda: ranks.processes.is_warm)
        pids, starts, releases, footprints = [], [], [], []
        for change, layout in enumerate(layouts * 2):
            started = time.monotonic()
            pids.append(ranks.start(recipe.override(layout)).pids[0])
            ranks.train(1)
            starts.append(time.monotonic() - started)
            ranks.train(2)
            if change % 2:  # the other releases come in the middle of an iteration
                ranks.finish()
            started = time.monotonic()
            ranks.release()
            releases.append(time.monotonic() - started)
            bench.store(pids=pids, seconds_to_the_first_iteration=starts, seconds_to_release=releases)
            assert ranks.processes.pids[0] == pids[0] and os.path.exists(f"/proc/{pids[0]}"), f"lost after {layout}"
            footprints.append(footprint(pids[0]))
        before, after = footprints[len(layouts) - 1], footprints[-1]
        bench.store(after_one_round=before._asdict(), after_two_rounds=after._asdict())
        for fault in (signal.SIGKILL, signal.SIGSTOP) if devices == 2 else ():
            stretch = ranks.start(recipe.override(ON_TWO_DEVICES[0]))
            ranks.train(3)
            os.kill(stretch.pids[1], fault)
            time.sleep(1)  # by then the survivor waits in a collective
            ranks.release()
            assert os.path.exists(f"/proc/{pids[0]}"), f"the survivor was lost after its peer's {fault.name}"
        ranks.start(recipe)
        ranks.train(2)
        ranks.release(keep=False)
    with contextlib.closing(KeptRanks(bench.ranks)) as undisturbed:
        undisturbed.start(recipe)
        undisturbed.train(max(ranks.records))
    ours, theirs = ([run.records[n]["loss"] for n in sorted(ranks.records)] for run in (ranks, undisturbed))
    bench.store(loss_error=relative(ours, theirs))
    assert bench.found["loss_error"] < 5e-3, "the run does not follow the undisturbed one"
    assert_no_growth(footprints[len(layouts) - 1 :])
