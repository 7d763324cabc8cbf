"""Reinforcement learning from a recipe: its speed beside TRL's GRPOTrainer, its weight updates, and what it learns.

    python -m benchmarks.rollouts [long] [short] [updates] [learning] [--trl MICRO_SIZE[,continuous] ...]

`long` and `short` train the same LoRA on the same prompts in fp32, one contender after another on the same 2 cores.
Both sample with the present weights. The learning rate is nearly 0, so that the answers stay equally long. A rate runs
from the first step's record to the last's, so it counts all that lies between. `updates` measures the caller's memory
and traffic while a sampler takes new weights. `learning` submits the shipped recipe as a job, and kills two nodes.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from packtrain import Recipe, Run, Trainer
from packtrain.node.host import peak_resident_memory
from packtrain.tools.eval import evaluate
from tests.support.cluster import Cluster, eventually
from tests.support.guides import with_this_python
from tests.support.installs import ROOT
from tests.support.sampling import tcp_bytes

RECIPE = "smollm2-grpo"
# For each case: the words before the question, the prompts in a step, TRL's steps, ours, and TRL's micro-batch sizes.
CASES = {"long": (470, 2, 3, 5, ["2", "8"]), "short": (0, 4, 3, 4, ["8", "32"])}
NEW_TOKENS = 32


def _recipe(case, steps, scratch):
    words, prompts, *_ = CASES[case]
    shipped, draw = Recipe.load(RECIPE), random.Random(0)
    records = [json.loads(line) for line in Path(shipped.data.sources[0].path).read_text().splitlines()]
    known = sorted({each["answer"] for each in records})
    for record in records if words else ():  # so no two prompts share more than their first few tokens
        record["system"] = " ".join(draw.choices(known, k=words + draw.randint(-20, 20)))
    (source := scratch / "prompts.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    settings = {"data.sources": [source], "data.seq_len": 640 if words else 128, "batch.global_size": prompts}
    settings |= {"rollouts.max_tokens": NEW_TOKENS, "sampler.max_staleness": 0, "optim.lr": 1e-9, "evaluation": {}}
    (path := scratch / f"{steps}.yaml").write_text(
        shipped.override(settings | {"train.iterations": steps, "run.dir": scratch / "run"}).to_yaml()
    )
    return path


def speed(case, scratch, trl_settings):
    _, prompts, trl_steps, our_steps, micro_sizes = CASES[case]
    rollouts = prompts * Recipe.load(RECIPE).rollouts.group
    command = [sys.executable, "-m", "packtrain", "train", _recipe(case, our_steps, scratch)]
    print(subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()[3].strip())
    found = {"ours": Run(scratch / "run").metrics()}
    rates = {}

    def report(name):
        records = list(found[name])
        rates[name] = rollouts * (len(records) - 1) / (records[-1]["time"] - records[0]["time"])
        length = statistics.mean(each["answer_tokens"] for each in records[1:])
        ratio = rates["ours"] / rates[name]
        print(
            f"{case}, {name}: {rates[name]:.2f} rollouts/s of {length:.1f} new tokens; ours is {ratio:.2f}x", flush=True
        )

    report("ours")
    subprocess.run(
        [*command, f"run.dir={scratch / 'ahead'}", "sampler.max_staleness=1"], check=True, capture_output=True
    )
    found[name := "ours with a staleness of 1"] = Run(scratch / "ahead").metrics()
    report(name)
    for setting in trl_settings or micro_sizes:
        command = [
            sys.executable,
            "-m",
            "benchmarks.grpo_baseline",
            _recipe(case, trl_steps, scratch),
            *setting.split(","),
        ]
        lines = subprocess.run(
            command, check=True, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        ).stdout.splitlines()
        found[name := f"TRL at {setting}"] = [json.loads(line) for line in lines if line.startswith(b"{")]
        report(name)


def measure_updates(layers, folder):
    """Print what this process, which holds a `Trainer`, spends on a `sample` call that needs new weights."""
    config = {"hidden_size": 512, "intermediate_size": 1536, "num_attention_heads": 8, "num_hidden_layers": int(layers)}
    recipe = Recipe(
        model={"preset": "tiny", "config": config},
        data={"seq_len": 64},
        parallel={"data": 2},
        checkpoint={"snapshot_budget": 0, "interval": 0},
        run={"dir": folder},
    )
    traffic, peaks = [], []
    with open(os.devnull, "w") as log, Trainer(recipe, log=log) as trainer:
        for _ in range(6):
            trainer.step([{"input_ids": [1, 2, 3]}])
            Path("/proc/self/clear_refs").write_text("5")  # which starts the peak anew
            memory, sent = psutil.Process().memory_info().rss, tcp_bytes()
            trainer.sample([[1]], max_tokens=1)
            traffic.append(tcp_bytes() - sent)
            peaks.append((peak_resident_memory(), peak_resident_memory() - memory))
    updates = [each for each in trainer.run.events() if each["event"] == "weights_sent"][1:]
    peak, growth = max(peaks[1:])
    seconds = statistics.median(each["seconds"] for each in updates)
    print(
        f"{updates[0]['bytes'] / 1e6:.0f} MB of weights in {seconds:.2f} s: "
        f"the caller's traffic is {statistics.median(traffic[1:]) / 1e3:.0f} kB, and its memory peaks at "
        f"{peak / 2**20:.0f} MiB, which is {growth / 2**20:.1f} MiB more than before the call"
    )


def updates(scratch):
    for layers in (2, 21):
        code = "import sys, benchmarks.rollouts as it; it.measure_updates(*sys.argv[1:])"
        subprocess.run([sys.executable, "-c", code, str(layers), scratch / str(layers)], check=True)


def learning(scratch):
    recipe, folder = Recipe.load(RECIPE), scratch / "run"
    tasks = json.dumps([task.model_dump(mode="json") for task in recipe.evaluation.tasks])
    before = evaluate(recipe.model.source, None, [f"evaluation.tasks={tasks}"])["tasks"]["held_out"]["accuracy"]
    with Cluster(include_dashboard=True, environment=with_this_python({"PATH": os.environ["PATH"]})) as cluster:
        cluster.add(1, 4)
        command = [sys.executable, "-m", "ray.scripts.scripts", "job", "submit"]
        variables = os.environ | cluster.environment | {"RAY_API_SERVER_ADDRESS": cluster.dashboard()}
        command += [
            "--runtime-env",
            "recipes/jobs/runtime-env.yaml",
            "--",
            "python",
            "-m",
            "packtrain",
            "train",
            RECIPE,
        ]
        with (log := scratch / "log").open("w") as out:
            job = subprocess.Popen(
                [*command, f"run.dir={folder}"],
                cwd=ROOT,
                env=variables,
                stdout=out,
                stderr=out,
            )

        def node_of(kind):
            event = [each for each in Run(folder).events() if each["event"] == kind][-1]
            return event.get("ranks", [event])[0]["node"]

        def has_reached(iteration):
            assert job.poll() is None, log.read_text()[-3000:]
            return f"iteration {iteration}/" in log.read_text()

        for iteration, kind in ((7, "layout"), (14, "sampler")):
            eventually(lambda iteration=iteration: has_reached(iteration), f"iteration {iteration}", 900)
            cluster.kill(node_of(kind))
        assert job.wait() == 0, log.read_text()[-3000:]
    print(*(line for line in log.read_text().splitlines() if not line.startswith(("iteration", "progress"))), sep="\n")
    records = list(Run(folder).metrics())
    scores = {0: before} | {
        each["iteration"]: each["tasks"]["held_out"]["accuracy"] for each in records if "tasks" in each
    }
    print("mean reward by step:", *(f"{each['reward']:.2f}" for each in records))
    print("held out:", ", ".join(f"{score:.1%} after {iteration}" for iteration, score in scores.items()))
    assert [each["iteration"] for each in records] == list(range(1, recipe.train.iterations + 1))
    assert scores[recipe.train.iterations] > before + 0.3, "the held-out score has not risen clearly"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=[*CASES, "updates", "learning"])
    parser.add_argument("--trl", nargs="+")
    arguments = parser.parse_args()
    os.environ.setdefault("PACKTRAIN_MATMUL", "torch")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for name in arguments.cases:
        with tempfile.TemporaryDirectory() as folder:
            speed(name, Path(folder), arguments.trl) if name in CASES else {"updates": updates, "learning": learning}[
                name
            ](Path(folder))
