"""`packtrain.Trainer` beside `packtrain train`, on the same 2 cores.

    python -m benchmarks.own_loop

Both train the benchmark model at DP2 on the same rows, and the losses must agree. Rates run from one step's record to
the next's, so they count all that lies between.
"""

import os
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.turns import Contender, packtrain_train, race, spread
from benchmarks.workload import workload
from packtrain import Recipe, Trainer
from packtrain.data.order.samples import Samples
from packtrain.tools.data import prepare


def step_on_the_recipes_rows(path, folder):
    recipe = Recipe.load(path)
    data = prepare(recipe, on_cluster=False)
    samples = Samples(data.plan, data.root)
    with Trainer(recipe.override({"data.sources": [], "run.dir": folder})) as trainer:
        for iteration in range(1, data.iterations + 1):
            trainer.step({"input_ids": ids} for ids in samples.train(data.plan.phase(1).samples(iteration)).input_ids)


def in_a_loop(name, folder, *command):
    contender = Contender(name, folder / "metrics.jsonl")
    contender.least_warm_up, contender.may_wait = 3, False
    return contender.start(*command)


def step(scratch):
    recipe = workload(scratch)
    (path := scratch / "recipe.yaml").write_text(recipe.to_yaml())
    code = "import sys, benchmarks.own_loop as it; it.step_on_the_recipes_rows(*sys.argv[1:])"
    with (
        in_a_loop("step", scratch / "loop", "-c", code, path, scratch / "loop") as ours,
        packtrain_train("train", recipe, scratch) as other,
    ):
        rates = race([ours, other], 1, 4, counted="tokens")
    np.testing.assert_allclose(*([record["loss"] for record in it.records()[:6]] for it in (ours, other)), rtol=1e-4)
    ratio = statistics.harmonic_mean(rates["step"]) / statistics.harmonic_mean(rates["train"])
    print(f"step {spread(rates['step'])} tokens/s, train {spread(rates['train'])}: {ratio:.2f}x", flush=True)


if __name__ == "__main__":
    os.environ.setdefault("PACKTRAIN_MATMUL", "torch")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with tempfile.TemporaryDirectory() as folder:
        step(Path(folder))
