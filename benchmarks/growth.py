"""The CPU time for ten times the phases, the sources or the turns of a conversation, without imports.

    python -m benchmarks.growth

It fails if one of them costs more than 15 times as much.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

from packtrain import Recipe
from packtrain.data.report import describe_batch
from packtrain.metrics.log import Log
from packtrain.tools import data
from tests.support.sequences import commit, course_of, recipe_of, started

MOST = 15


def phases(folder, count):
    """A start, and a continuation with a change by hand."""
    (corpus := folder / "corpus.txt").write_text("".join(f"document {n}\n" for n in range(5000)))
    planned = {2 * n: {"optim.lr": n * 1e-6, "batch.global_size": 2 + n % 3} for n in range(1, count)}
    recipe = recipe_of(corpus, planned).override({"train.iterations": 2 * count, "run.dir": folder / "run"})
    (folder / "recipe.yaml").write_text(recipe.to_yaml())
    yield
    with started(Recipe.load(folder / "recipe.yaml"), False, Log(quiet=True)) as recorder, recorder:
        commit(recorder, count, course_of(recorder.prepared, count, count))
    with started(Recipe.load(folder / "run", ["optim.clip=2"]), True, Log(quiet=True)) as recorder, recorder:
        assert recorder.prepared.recipe.at(count + 1).optim.clip == 2


def show(recipe):
    prepared, samples = data.global_batch(recipe, 1)
    assert list(describe_batch(prepared, data.rows_of(prepared, samples)))


def sources(folder, count):
    """`data show`, with nothing in the cache."""
    paths = [folder / f"{number}.txt" for number in range(count)]
    for path in paths:
        path.write_text("".join(f"line {n} of {path}\n" for n in range(5)))
    yield
    show(recipe_of(paths[0], {}).override({"data.sources": paths, "run.dir": folder / "run"}))


def turns(folder, count):
    """`data show` on one conversation."""
    messages = [{"role": ("user", "assistant")[n % 2], "content": f"Turn number {n}."} for n in range(count)]
    (path := folder / "chat.jsonl").write_text(json.dumps({"messages": messages}) + "\n")
    yield
    show(recipe_of(path, {}).override({"data.seq_len": 60 * count, "run.dir": folder / "run"}))


def cpu_seconds(case, count):
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["PACKTRAIN_CACHE"] = f"{scratch}/cache"
        next(steps := case(Path(scratch), count))
        began = time.process_time()
        next(steps, None)
        return time.process_time() - began


def main():
    ratios = []
    for case, count in ((phases, 100), (sources, 200), (turns, 100), (turns, 1000)):
        _, few, many = (cpu_seconds(case, each) for each in (10, count, 10 * count))  # the first pays for the imports
        ratios.append(many / few)
        print(f"| {case.__name__} | {count:,}: {few:.2f} s | {10 * count:,}: {many:.2f} s | {ratios[-1]:.1f}x |")
    sys.exit(f"a cost grew more than {MOST} times" if max(ratios) > MOST else 0)


if __name__ == "__main__":
    main()
