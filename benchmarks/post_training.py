"""LoRA beside PEFT, and the objectives beside TRL, on SmolLM2-135M's shape: a process each, on the same 2 cores.

    python -m benchmarks.post_training [CASE...] [--settings SETTING...]

Each of a baseline's settings takes its turns beside Packtrain, and the losses must agree. For PEFT a setting is
`packed,ROWS` or `documents,COUNT`, padded after sorting by length. For TRL it is the pairs in a micro-batch, then
`resident` or `precomputed` for the reference model, and `checkpointing` if it is to recompute its layers. Packtrain
then recomputes them too, in a race of its own. `qlora` has four-bit weights on both sides, and `qlora-bf16` sets those
beside Packtrain's own LoRA in bf16. Both sides use torch's products, unless PACKTRAIN_MATMUL=auto is set.

For `lora-dropout`, `kto` and `reward` the losses differ between the sides, which draw their own masks, mismatched
answers and initial head. The tests compare those losses, and here only the records must agree.

For `distill` a setting is the conversations in a micro-batch of TRL's GKDTrainer. Its loss is over all tokens, and
ours over the teacher's 64 likeliest tokens and the remaining mass, so there only the tokens must agree.
"""

import argparse
import contextlib
import functools
import itertools
import os
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.post_training_recipes import distill_recipe, dpo_recipe, kto_recipe, lora_recipe
from benchmarks.turns import Contender, bare_ranks, packtrain_train, race, race_to_the_end, spread, start_of_scoring
from packtrain_models.families.presets import PRESETS

SETTINGS = {
    "lora": ["packed,1", "documents,1", "documents,4"],
    "lora-dropout": ["packed,1", "documents,1", "documents,4"],
    "qlora": ["documents,1"],
    "qlora-bf16": ["16 bits"],
    "dpo": [
        "1,resident",
        "1,precomputed",
        "2,precomputed",
        "1,precomputed,checkpointing",
        "2,precomputed,checkpointing",
    ],
    "kto": ["2,resident", "2,precomputed"],
    "reward": ["1,none", "2,none"],
    "distill": ["1", "1,checkpointing"],
}
# SmolLM2-360M's shape.
TEACHER = PRESETS["smollm2-135m"] | {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 32}
TEACHER |= {"num_attention_heads": 15, "num_key_value_heads": 5}


def baseline(kind, setting, recipe, scratch):
    (path := Path(scratch) / f"{kind}.yaml").write_text(recipe.to_yaml())
    contender = Contender(setting, Path(scratch) / f"{kind}-{setting}.jsonl")
    with contender.metrics.open("w") as out:
        return contender.start("-m", "benchmarks.post_training_baselines", kind, setting, path, stdout=out)


def qlora(scratch, model, settings):
    return lora(scratch, model | {"quantize": "nf4"}, settings, global_size=1)


def qlora_in_bf16(scratch, model, settings):
    recipe = lora_recipe(scratch, model, 1024, 1, 100).override({"train.precision": "bf16"})
    with (
        bare_ranks("ours", recipe.override({"model.quantize": "nf4"}), scratch) as ours,
        bare_ranks(settings[0], recipe, scratch) as wide,
    ):
        return [ours, wide], race([ours, wide], 1, 3)


def lora(scratch, model, settings, global_size=2, dropout=None):
    recipe = lora_recipe(scratch, model, 1024, global_size, 100).override({"lora.dropout": dropout})
    with contextlib.ExitStack() as stack:
        everyone = [stack.enter_context(packtrain_train("ours", recipe, scratch))]
        everyone += [stack.enter_context(baseline("peft", setting, recipe, scratch)) for setting in settings]
        rates = race(everyone, 1, 3)
    first_losses = [each.records()[0]["loss"] for each in everyone]
    np.testing.assert_allclose(first_losses, first_losses[0], rtol=1e-4)
    return everyone, rates


def dpo(scratch, model, settings):
    """Each contender's rate is over one epoch, from the start of the reference's scoring to the last step."""
    recompute = "full" if settings[0].endswith("checkpointing") else "none"
    recipe = dpo_recipe(scratch, model, 1024, 2, 3).override({"memory.recompute": recompute})
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(packtrain_train("ours", recipe, scratch))
        everyone = [ours, *(stack.enter_context(baseline("trl", setting, recipe, scratch)) for setting in settings)]
        pairs = len(Path(recipe.data.sources[0].path).read_text().splitlines())
        seconds = race_to_the_end(
            everyone,
            lambda each: start_of_scoring(each, "reference"),
            lambda each: sum(record["pairs"] for record in each.records()) >= pairs,
        )
    rates = {name: [pairs / each] for name, each in seconds.items()}
    ours_losses, *others = ([record["loss"] for record in each.records() if record["pairs"]] for each in everyone)
    print(f"DPO's losses: ours {ours_losses}, TRL's {others}", file=sys.stderr)
    for losses in others:
        np.testing.assert_allclose(ours_losses, losses, rtol=1e-4)
    return everyone, rates


def kto_or_reward(kind, scratch, model, settings):
    """Each contender's rate is over one epoch of three steps. For KTO it begins with the reference's scoring."""
    recipe = (kto_recipe if kind == "kto" else dpo_recipe)(scratch, model, 1024, 2, 3 + (kind == "reward"))
    recipe = recipe.override({"objective": kind, "run.dir": Path(scratch) / f"run-{kind}"})
    with contextlib.ExitStack() as stack:
        everyone = [stack.enter_context(packtrain_train("ours", recipe, scratch))]
        everyone += [stack.enter_context(baseline("trl", setting, recipe, scratch)) for setting in settings]

        def steps(each):
            return [record for record in each.records() if "loss" in record]

        def start(each):
            return start_of_scoring(each, "reference") if kind == "kto" else steps(each) and steps(each)[0]["time"]

        seconds = race_to_the_end(everyone, start, lambda each: len(steps(each)) == recipe.train.iterations)
    return everyone, {name: [3 * (8 if kind == "kto" else 4) / each] for name, each in seconds.items()}


def distill(scratch, model, settings):
    """Each contender's rate is over three iterations, from before the teacher's first pass to the last step."""
    from tests.support.reference import make_model

    teacher = Path(scratch) / "teacher"
    if not teacher.exists():
        make_model(teacher, TEACHER)
    recompute = "full" if settings[0].endswith("checkpointing") else "none"
    recipe = distill_recipe(scratch, model, teacher, 1024, 2, 3).override({"memory.recompute": recompute})
    with contextlib.ExitStack() as stack:
        everyone = [stack.enter_context(packtrain_train("ours", recipe, scratch))]
        everyone += [stack.enter_context(baseline("gkd", setting, recipe, scratch)) for setting in settings]
        seconds = race_to_the_end(
            everyone,
            lambda each: start_of_scoring(each, "teacher"),
            lambda each: sum(record["tokens"] > 0 for record in each.records()) == 3,
        )
    (tokens,) = {sum(record["tokens"] for record in each.records()) for each in everyone}
    return everyone, {name: [tokens / each] for name, each in seconds.items()}


def main():
    from tests.support.reference import make_model

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(SETTINGS))
    parser.add_argument("--settings", nargs="+", help="the baseline's, instead of its own")
    options = parser.parse_args()
    os.environ.setdefault("PACKTRAIN_MATMUL", "torch")
    os.environ["OMP_WAIT_POLICY"] = "passive"  # spinning threads make the warm-up, where all run at once, take minutes
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print("| case | baseline's setting | ours | the baseline's | ratio | peak memory |")
    with tempfile.TemporaryDirectory() as scratch:
        model = {"source": make_model(Path(scratch) / "model", PRESETS["smollm2-135m"])}
        races = [
            (name, list(alike))
            for name in options.cases or SETTINGS
            for _, alike in itertools.groupby(options.settings or SETTINGS[name], lambda each: "checkpointing" in each)
        ]
        for name, settings in races:
            cases = {"lora": lora, "qlora": qlora, "qlora-bf16": qlora_in_bf16, "dpo": dpo, "distill": distill}
            cases |= {kind: functools.partial(kto_or_reward, kind) for kind in ("kto", "reward")}
            cases["lora-dropout"] = functools.partial(lora, dropout=0.05)
            (ours, *others), rates = cases[name](scratch, model, settings)
            digits, memory = 3 * (name in ("dpo", "kto", "reward")), ours.records()[-1]["peak_memory_bytes"]
            for other in others:
                ratio = statistics.median(rates["ours"]) / statistics.median(rates[other.name])
                theirs = other.records()[-1]["peak_memory_bytes"]
                print(
                    f"| {name} | {other.name} | {spread(rates['ours'], digits)} | "
                    f"{spread(rates[other.name], digits)} | {ratio:.2f}x | "
                    f"{memory / 2**30:.2f} / {theirs / 2**30:.2f} GiB = {memory / theirs:.2f}x |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
