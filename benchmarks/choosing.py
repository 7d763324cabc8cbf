"""The layout that a run chooses against the best of all that fit, measured on two CPU ranks for three model shapes.

    python -m benchmarks.choosing [--shapes deep wide experts] [--all] [--shrunk]

Each shape has a memory limit that rules some layouts out. Every layout of two ranks that still fits is timed once.
The chosen one and the two fastest others are then timed again in turns, since the minimum of many noisy timings is
too low. Without `--all`, a setting is left out if the same one fits with less recomputation, which is less work.
"""

import argparse
import os
import statistics
import tempfile
import time
from dataclasses import replace

from packtrain import Recipe
from packtrain.layout.assessing import Assessor, memory_of_a_rank
from packtrain.layout.candidates import SearchSpace
from packtrain.layout.choosing import Devices, LayoutChooser, Lessons
from packtrain.layout.memory import surely_needed
from packtrain.model.trained import trained_config
from tests.support.bare import Bare

NAMES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"
EXPERTS = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
# The sizes in the order of NAMES, other keys of the config, the sequence length and the global batch.
SHAPES = {
    "deep": ((192, 512, 8, 4, 4), {"vocab_size": 1024}, 512, 4),
    "wide": ((768, 2048, 2, 12, 4), {"vocab_size": 4096}, 256, 2),
    "experts": ((256, 384, 4, 4, 4), EXPERTS | {"vocab_size": 1024}, 512, 4),
}
# The room for tensors, as a multiple of those of the layout that is chosen where memory is plentiful. For the wide
# shape that layout is nearly the leanest, so less room would leave nothing to choose from.
ROOM = {"deep": 0.8, "wide": 1.4, "experts": 0.8}
TARGET = 1.1
_WARM_UP = 2


def recipe_of(shape, scratch, shrunk):
    sizes, others, seq_len, batch = SHAPES[shape]
    config = dict(zip(NAMES, sizes, strict=True)) | others | ({"num_hidden_layers": 2} if shrunk else {})
    return Recipe(
        model={"preset": "benchmark", "config": config, "tokenizer": "bytes"},
        data={"sources": ["builtin:python-docs"], "seq_len": 32 if shrunk else seq_len, "cache": f"{scratch}/cache"},
        batch={"global_size": batch},
        parallel={"devices": 2},
        train={"iterations": 1, "device": "cpu"},
        checkpoint={"every": 0},
    )


def all_that_fit(assessor, config, devices, keeps_all):
    space = SearchSpace([config], "cpu", assessor.shape.seq_len, {}, lambda layout: True)
    layouts = [each for each in space.widest_layouts(devices, 2, assessor.shape.samples) if each.world_size == 2]
    sized = (
        settings._replace(micro_size=size)
        for layout in layouts
        for settings in space.all_settings(layout)
        for size in assessor.micro_sizes(layout)
    )
    fitting = {}
    for candidate in sized:  # those with less recomputation come first
        if surely_needed(assessor.tensor_bytes(candidate), "cpu") <= memory_of_a_rank(candidate.layout, devices):
            fitting.setdefault(candidate if keeps_all else candidate._replace(recompute=""), candidate)
    return list(fitting.values())


def seconds_of(bare, recipe, candidate, scratch, iterations):
    settings = {name: dict(section) for name, section in candidate.sections(recipe).items()}
    settings |= {"batch.micro_size": candidate.micro_size, "train.iterations": _WARM_UP + iterations}
    result = bare.train(recipe.override(settings | {"run.dir": f"{scratch}/{time.time_ns()}"}))
    return [milliseconds / 1000 for milliseconds in result["iteration_ms"][_WARM_UP:]]


def compare(bare, shape, scratch, options):
    """Print each timing, and return the chosen layout's time as a multiple of the best one's."""
    recipe = recipe_of(shape, scratch, options.shrunk)
    config = trained_config(recipe)
    chooser = LayoutChooser(recipe, config)
    assessor = Assessor(recipe, config, None, "fp32", None)
    plenty = Devices((2,), 1 << 40, core_flops=bare.node["core_flops"])
    unlimited = chooser.choose(plenty, Lessons()).candidate
    leanest = min(map(assessor.tensor_bytes, all_that_fit(assessor, config, plenty, keeps_all=True)))
    room = max(int(ROOM[shape] * assessor.tensor_bytes(unlimited)), leanest)
    devices = replace(plenty, memory=surely_needed(room, "cpu"))
    choice = chooser.choose(devices, Lessons())
    print(f"{shape}: with plenty of memory, {unlimited}. With less, {choice.reason}", flush=True)
    candidates = dict.fromkeys([choice.candidate, *all_that_fit(assessor, config, devices, options.all)])
    first = {}
    for candidate in list(candidates)[: 2 if options.shrunk else None]:
        first[candidate] = statistics.median(seconds_of(bare, recipe, candidate, scratch, 3))
        hardware = assessor.hardware(devices, candidate.layout.tensor, candidate.layout.world_size)
        predicted = sum(assessor.parts(candidate, hardware, assessor.deferred(candidate, devices)))
        print(f"  {first[candidate]:.3f} s (predicted {predicted:.3f}): {candidate}", flush=True)
    rivals = [each for each in sorted(first, key=first.get) if each != choice.candidate][:2]
    again = {candidate: [] for candidate in (choice.candidate, *rivals)}
    for _ in range(1 if options.shrunk else 2):
        for candidate, timings in again.items():
            timings += seconds_of(bare, recipe, candidate, scratch, 5)
    final = {candidate: statistics.median(timings) for candidate, timings in again.items()}
    best = min(final, key=final.get)
    ratio = final[choice.candidate] / final[best]
    print(f"| {shape} | {len(first)} | {choice.candidate} | {best} | {ratio:.2f}x |", flush=True)
    return ratio


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--all", action="store_true", help="also time settings that only recompute more")
    parser.add_argument("--shrunk", action="store_true", help="only check that the benchmark runs")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    bare = Bare()
    with tempfile.TemporaryDirectory() as scratch:
        worst = max(compare(bare, shape, scratch, options) for shape in options.shapes)
    print(f"The chosen layout takes at most {worst:.2f}x the best one's time; the target is {TARGET}x.")


if __name__ == "__main__":
    main()
