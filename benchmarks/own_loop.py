"""`packtrain.Trainer` beside `packtrain train`, and the GRPO example beside TRL's GRPOTrainer, on the same 2 cores.

    python -m benchmarks.own_loop [step] [grpo] [learning]

Rates run from one step's record to the next's, so they count all that lies between. In `step` both train the benchmark
model at DP2 on the same rows, and the losses must agree. In `grpo` the learning rate is nearly 0, so that the answers
stay equally long on both sides. `learning` runs the example as it is on a cluster, and kills its trainer's node.
"""

import contextlib
import os
import re
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.turns import Contender, packtrain_train, race, spread
from benchmarks.workload import workload
from packtrain import Recipe, Run, Trainer
from packtrain.data.order.samples import Samples
from packtrain.recipe.paths import shipped_folder
from packtrain.tools.data import prepare
from tests.support.cluster import Cluster, eventually

EXAMPLE = shipped_folder() / "grpo.py"
TRL_MICRO_SIZES = 8, 32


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


def grpo(scratch):
    settings = "optim.lr=1e-9", "train.iterations=100"
    with contextlib.ExitStack() as stack:
        everyone = []
        for size in TRL_MICRO_SIZES:
            everyone.append(stack.enter_context(Contender(f"TRL, {size} at a time", scratch / f"trl-{size}.jsonl")))
            with everyone[-1].metrics.open("w") as out:
                everyone[-1].start("-m", "benchmarks.grpo_baseline", size, *settings, stdout=out).warm_up_alone()
        own = *settings, f"run.dir={scratch / 'ours'}", "train.hang_timeout=3600"
        everyone.append(stack.enter_context(in_a_loop("ours", scratch / "ours", EXAMPLE, *own)))
        rates = race(everyone, 1, 4, counted="global_batch_size")
    for each in everyone:
        ratio = statistics.harmonic_mean(rates["ours"]) / statistics.harmonic_mean(rates[each.name])
        length = statistics.mean(record["trained_tokens"] / record["global_batch_size"] for record in each.records())
        print(f"{each.name}: {spread(rates[each.name], 2)} rollouts/s of {length:.1f} new tokens; ours is {ratio:.2f}x")


def learning(scratch):
    with Cluster() as cluster, Contender("example", scratch / "run/metrics.jsonl") as example:
        cluster.add(1, 3)
        with (log := scratch / "log").open("w") as out:
            example.start(EXAMPLE, f"run.dir={scratch / 'run'}", environment=cluster.environment, stdout=out)
        (process,) = example.processes
        eventually(lambda: process.poll() is not None or len(example.records()) >= 7, "seventh step", 1800)
        layouts = [each for each in Run(scratch / "run").events() if each["event"] == "layout"]
        cluster.kill(layouts[-1]["ranks"][0]["node"])
        assert process.wait() == 0
    print(*(line for line in log.read_text().splitlines() if not line.startswith("iteration")), sep="\n")
    before, after = map(float, re.findall(r"held out.*reward (\S+),", log.read_text()))
    assert Run(scratch / "run").status()["faults"] == 1
    assert after > before + 0.2, "the reward on held-out prompts has not risen clearly"


if __name__ == "__main__":
    os.environ.setdefault("PACKTRAIN_MATMUL", "torch")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for case in sys.argv[1:] or ("step", "grpo", "learning"):
        with tempfile.TemporaryDirectory() as folder:
            {"step": step, "grpo": grpo, "learning": learning}[case](Path(folder))
