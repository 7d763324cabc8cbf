"""Draws of the generator of combinations, each trained beside one rank and Transformers, or traced for a GPU.

    python -m benchmarks.combinations train [--count 1000] [--first 0] [--seed 0] [--shrink]
    python -m benchmarks.combinations trace [--count 200]
    python -m benchmarks.combinations exact [--count 300]
    python -m benchmarks.combinations refuse

`train` compares each iteration's loss and gradient norm, and the exported weights. `trace` takes the same draws at real
models' widths, and fails for a deadlock, a race or a needless wait of the host; it also reports how far the memory
estimate lies from each trace. `exact` trains each draw in exact mode at two layouts, and compares their bits. `refuse`
tries every pair of values that Packtrain must refuse by name. With `--shrink`, a draw that fails in `train` or `trace`
is reduced to the simplest recipe that still fails, which takes a few minutes.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import sys
import tempfile

import torch

from tests.support.bare import Bare
from tests.support.combinations import covering
from tests.support.combinations.cases import traced_case, training_case
from tests.support.combinations.checks import Checker
from tests.support.combinations.exact_pairs import exact_pairs
from tests.support.combinations.workspace import Workspace


def figure_of(checker, kind, draw):
    """Return the largest error as a share of its tolerance, or the estimate's error. Raises if the draw fails."""
    if kind == "refuse":
        return checker.check_refusal(draw)
    if kind == "exact":
        checker.check_exact_pair(draw)
        return None
    if kind == "train":
        return checker.check(training_case(draw, checker.workspace))
    trace = (case := traced_case(draw, checker.workspace)) and checker.check(case)
    return trace and trace["estimated_bytes"] / trace["peak_bytes"] - 1


def described(checker, kind, draw, error, shrinks):
    if kind == "exact":
        return str(error)
    make = traced_case if kind == "trace" else training_case
    if shrinks and kind != "refuse":
        try:
            checker.check_draw(draw, make)
        except AssertionError as shrunk:
            return str(shrunk)
    return f"{error}\n\n{make(draw, checker.workspace)}"


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=("train", "trace", "exact", "refuse"))
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shrink", action="store_true")
    return parser.parse_args()


def main():
    options = parse()
    torch.set_num_threads(1)
    draws = {"refuse": covering.refusals, "exact": exact_pairs}.get(options.kind, covering.draws)(options.seed)
    figures, tried, failed = [], 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(PACKTRAIN_CACHE=f"{scratch}/cache", OMP_WAIT_POLICY="passive")
        bare = Bare(preloaded=["bitsandbytes", "tests.support.exact_entries"])
        checker = Checker(bare, Workspace(scratch))
        with contextlib.closing(bare.server):
            for number, draw in itertools.islice(enumerate(draws), options.first, options.first + options.count):
                tried += 1
                try:
                    figure = figure_of(checker, options.kind, draw)
                except Exception as error:
                    failed += 1
                    print(f"draw {number} FAILED: {described(checker, options.kind, draw, error, options.shrink)}")
                else:
                    figures += [] if figure is None else [figure]
                    family = (draw[0] if options.kind == "exact" else draw)["family"]
                    print(f"draw {number}, {family}: {'passed' if figure is None else f'{figure:+.4f}'}")
                sys.stdout.flush()
    print(f"{tried} draws, of which {failed} failed")
    if figures:
        what = "the estimate's error" if options.kind == "trace" else "the largest error, as a share of its tolerance"
        middle = statistics.median(map(abs, figures))
        print(f"{what}, in {len(figures)} draws: {min(figures):+.1%} to {max(figures):+.1%}, median size {middle:.1%}")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
