"""Run folders with chosen figures, written without training."""

import json

from packtrain import Recipe
from packtrain.layout.ranks import Layout
from packtrain.metrics.fields import TIMERS
from packtrain.metrics.records import RankRecord, merge

START = 1_800_000_000.0
NODE = {
    "host": "a",
    "cpu": "Some CPU",
    "cpu_has": "AVX2",
    "cpu_capability": "AVX2",
    "cores": 8,
    "limits": {},
    "gpus": [],
}


def record(iteration, dp=2, loss=3.0, matmul_ms=10.0, **timer_ms):
    phases = dict.fromkeys(TIMERS, 1.0) | {"compute": 96.0} | timer_ms
    shared = {"iteration": iteration, "consumed_samples": 8 * iteration, "global_batch_size": 8, "micro_batch_size": 1}
    shared |= {"lr": 1e-3, "grad_norm": 1.0, "loss_scale": 1.0, "skipped": False, "time": START + 5 + iteration / 10}
    shared |= {"skipped_iterations": 0, "nan_iterations": 0, "loss": loss}
    tokens, total = 1024 // dp, sum(phases.values())
    figures = tokens, tokens, 10**6 * tokens, total, phases, matmul_ms, 10**9, 1e11, 2**30
    return merge([RankRecord(rank, "node", Layout(1, 1, dp), shared, *figures) for rank in range(dp)])


def run_folder(folder, records, events=(), overrides=(), **node):
    folder.mkdir(parents=True)
    layout = {"event": "layout", "time": START + 5, "iteration": 1, "tp": 1, "pp": 1, "dp": 2}
    events = [{"event": "start", "time": START, "iteration": 1}, layout, *events]
    for name, lines in (("metrics", records), ("events", events)):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    (folder / "recipe.yaml").write_text(Recipe.load("quickstart", overrides).to_yaml())
    nodes = {"node": NODE | {"ranks": 2, "threads": 4} | node}
    (folder / "environment.json").write_text(json.dumps({"device": "cpu", "precision": "fp32", "nodes": nodes}))
    (folder / "run.json").write_text(
        json.dumps({"version": 1, "state": "finished", "iteration": len(records), "iterations": 99})
    )
    return str(folder)
