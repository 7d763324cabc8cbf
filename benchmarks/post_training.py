"""LoRA beside Transformers + PEFT, and DPO beside TRL, on SmolLM2-135M's shape: one process each, on the same 2 cores.

    python -m benchmarks.post_training [lora] [dpo] [--settings SETTING...]

Each of a baseline's settings takes its turns beside Packtrain, and the fastest counts. For PEFT a setting is
`packed,ROWS` or `documents,COUNT`, padded after sorting by length; for TRL it is the pairs in a micro-batch.
"""

import argparse
import contextlib
import json
import os
import statistics
import string
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.turns import TURN_SECONDS, Contender, packtrain_train, race, spread
from packtrain import Recipe
from packtrain.runs.journal import read_lines
from packtrain.storage import Location
from packtrain_models.presets import PRESETS

SETTINGS = {"lora": ["packed,1", "documents,1", "documents,4"], "dpo": ["1", "4"]}


def _recipe(scratch, name, records, model, seq_len, global_size, iterations, **more):
    (path := Path(scratch) / f"{name}-{seq_len}.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    return Recipe(
        model=model | {"tokenizer": "bytes"},
        data={"sources": [path], "seq_len": seq_len, "cache": Path(scratch) / "cache"},
        batch={"global_size": global_size},
        optim={"lr": 1e-5, "schedule": "constant", "warmup": 0, "weight_decay": 0},
        train={"iterations": iterations, "device": "cpu", "hang_timeout": 3600},
        run={"dir": Path(scratch) / f"run-{name}"},
        **more,
    )


def _texts(seq_len):
    """Of a twentieth to a fifth of a sample. With the byte tokenizer, a letter is a token."""
    draw, letters = np.random.default_rng(0), list(string.ascii_letters)
    while True:
        yield "".join(draw.choice(letters, draw.integers(seq_len // 20, seq_len // 5)))


def lora_recipe(scratch, model, seq_len, global_size, iterations):
    """Conversations of one question and one answer."""
    texts, count = _texts(seq_len), 5 * global_size * min(iterations, 20)
    records = ({"prompt": next(texts), "completion": next(texts)} for _ in range(count))
    return _recipe(scratch, "lora", records, model, seq_len, global_size, iterations, lora={"rank": 16})


def dpo_recipe(scratch, model, seq_len, global_size, iterations):
    """A prompt is as long as an answer, on average."""
    texts, count = _texts(seq_len), 2 * global_size * iterations
    records = ({key: next(texts) for key in ("prompt", "chosen", "rejected")} for _ in range(count))
    more = {"objective": "dpo", "memory": {"recompute": "selective"}}
    return _recipe(scratch, "dpo", records, model, seq_len, global_size, iterations, **more)


def baseline(kind, setting, recipe, scratch):
    (path := Path(scratch) / f"{kind}.yaml").write_text(recipe.to_yaml())
    contender = Contender(setting, Path(scratch) / f"{kind}-{setting}.jsonl")
    with contender.metrics.open("w") as out:
        return contender.start("-m", "benchmarks.post_training_baselines", kind, setting, path, stdout=out)


def lora(scratch, model, settings):
    recipe = lora_recipe(scratch, model, 1024, 2, 100)
    with contextlib.ExitStack() as stack:
        everyone = [stack.enter_context(packtrain_train("ours", recipe, scratch))]
        everyone += [stack.enter_context(baseline("peft", setting, recipe, scratch)) for setting in settings]
        rates = race(everyone, 1, 3)
    first_losses = [each.records()[0]["loss"] for each in everyone]
    np.testing.assert_allclose(first_losses, first_losses[0], rtol=1e-4)
    return everyone, rates


def dpo(scratch, model, settings):
    """Each contender's rate is over one epoch, from the start of the reference's scoring to the last step."""
    recipe = dpo_recipe(scratch, model, 1024, 2, 4).override({"train.epochs": 1})
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(packtrain_train("ours", recipe, scratch))
        everyone = [ours, *(stack.enter_context(baseline("trl", setting, recipe, scratch)) for setting in settings)]
        pairs, events = (
            len(Path(recipe.data.sources[0].path).read_text().splitlines()),
            ours.metrics.with_name("events.jsonl"),
        )
        started = {}

        def start_of(each):
            lines = (
                [e for _, e in read_lines(Location.of(events)) if e["event"] == "reference"]
                if each is ours
                else each.records()
            )
            return lines and lines[0]["time"]

        def last_record(each):
            records = each.records()
            totals = np.cumsum([record["pairs"] for record in records])
            return next((record for record, total in zip(records, totals, strict=True) if total >= pairs), None)

        while len(started) < len(everyone):
            assert all(process.poll() is None for each in everyone for process in each.processes), "a contender ended"
            for each in everyone:
                if each not in started and (start := start_of(each)):
                    each.pause()
                    started[each], each.turns = start, [(start, time.time())]
            time.sleep(0.05)
        while unfinished := [each for each in everyone if not last_record(each)]:
            for each in unfinished:
                each.take_turn(TURN_SECONDS)
        rates = {}
        for each in everyone:
            done = sum(record["pairs"] for record in each.records())
            rates[each.name] = [done / each.own_seconds(started[each], each.records()[-1]["time"])]
            each.resume()
    return everyone, rates


def main():
    from tests.support.reference import make_model

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(SETTINGS))
    parser.add_argument("--settings", nargs="+", help="the baseline's, instead of its own")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    print("| case | baseline's setting | ours | the baseline's | ratio | peak memory |")
    with tempfile.TemporaryDirectory() as scratch:
        model = {"source": make_model(Path(scratch) / "model", PRESETS["smollm2-135m"])}
        for name in options.cases or SETTINGS:
            (ours, *others), rates = {"lora": lora, "dpo": dpo}[name](
                scratch, model, options.settings or SETTINGS[name]
            )
            digits, memory = 3 * (name == "dpo"), ours.records()[-1]["peak_memory_bytes"]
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
