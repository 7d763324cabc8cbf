"""What computing a shared prefix once gains in training, on 2 cores with torch's own matrix products on both sides.

    python -m benchmarks.shared_prefixes policy [--settings 2,1,eager 2,2,compiled]
    python -m benchmarks.shared_prefixes conversations unshared --against CHECKOUT

`policy` sets `Trainer.step` beside the training step of TRL's GRPOTrainer, on groups of 8 answers of 128 tokens
to a prompt of 1,024. Each of TRL's settings is its processes, its micro-batch size, and eager or compiled layers.
The other cases set these ranks beside those of another checkout of Packtrain, such as one that shares no prefixes.
`conversations` has 8 turns with reasoning under Qwen3's template, and in `unshared` no two documents begin alike.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import string
import tempfile
from importlib import resources
from pathlib import Path

import numpy as np

from benchmarks.turns import Contender, bare_ranks, race, spread
from benchmarks.workload import SHAPES, workload
from packtrain import Recipe, Trainer
from tests.support.cluster import free_port

PROMPTS, ANSWERS, PROMPT_TOKENS, ANSWER_TOKENS = 2, 8, 1024, 128
TRL_SETTINGS = "1,2,eager", "2,1,eager", "2,1,compiled"


def rollouts(step):
    draw = np.random.default_rng(step)
    vocabulary = SHAPES["benchmark"]["vocab_size"]
    return [
        {
            "input_ids": [*prompt, *draw.integers(0, vocabulary, ANSWER_TOKENS).tolist()],
            "loss_mask": [0] * PROMPT_TOKENS + [1] * ANSWER_TOKENS,
            "advantages": draw.normal(),
            "logprobs": [-10.4] * (PROMPT_TOKENS + ANSWER_TOKENS),
        }
        for prompt in draw.integers(0, vocabulary, (PROMPTS, PROMPT_TOKENS)).tolist()
        for _ in range(ANSWERS)
    ]


def step_for_ever(path):
    with Trainer(path) as trainer:
        while True:
            trainer.step(rollouts(trainer.iteration))


def trl(setting, path):
    processes, micro_size, mode = setting.split(",")
    contender = Contender(f"TRL at {setting}", path.with_name(f"trl-{setting}.jsonl"))
    environment = {"OMP_NUM_THREADS": str(2 // int(processes))}
    if processes != "1":
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": processes}
        environment |= {"LOCAL_WORLD_SIZE": processes}
    with contender.metrics.open("w") as out:
        for rank in map(str, range(int(processes))):
            place = environment | ({"RANK": rank, "LOCAL_RANK": rank} if processes != "1" else {})
            contender.start("-m", "benchmarks.policy_baseline", path, micro_size, mode, environment=place, stdout=out)
    return contender


def policy(scratch, options):
    recipe = workload(scratch).override({"objective": "policy", "data.sources": [], "data.seq_len": 2048})
    (path := scratch / "recipe.yaml").write_text(recipe.to_yaml())
    with contextlib.ExitStack() as stack:
        everyone = []
        for setting in options.settings:
            everyone.append(stack.enter_context(trl(setting, path)))
            everyone[-1].warm_up_alone()
        ours = stack.enter_context(Contender("ours", Path(recipe.run.dir) / "metrics.jsonl"))
        ours.least_warm_up, ours.may_wait = 3, False
        ours.start("-c", "import sys, benchmarks.shared_prefixes as it; it.step_for_ever(sys.argv[1])", path)
        rates = race([*everyone, ours], 1, 2, counted="trained_tokens")
    for each in everyone:
        losses = ([record["loss"] for record in it.records()[:3]] for it in (ours, each))
        np.testing.assert_allclose(*losses, rtol=1e-4, atol=1e-5)
        report(each.name, rates["ours"], rates[each.name])


def report(name, ours, theirs):
    ratio = statistics.harmonic_mean(ours) / statistics.harmonic_mean(theirs)
    print(f"| {name} | {spread(ours)} trained tokens/s | {spread(theirs)} | {ratio:.2f}x |", flush=True)


def beside_the_other_checkout(name, recipe, scratch, checkout, timed):
    folder = Path(checkout).resolve()
    paths = {"PYTHONPATH": os.pathsep.join(str(folder / each) for each in ("", "models", "platform"))}
    theirs = recipe.override({"data.cache": scratch / "their-cache", "run.dir": scratch / "their-run"})
    with (
        bare_ranks("ours", recipe, scratch) as ours,
        bare_ranks("theirs", theirs, scratch, paths, prefix=("env", f"--chdir={folder}")) as other,
    ):
        rates = race([ours, other], 1, timed, counted="trained_tokens")
    tokens, computed = (sum(record[key] for record in ours.records()) for key in ("tokens", "computed_tokens"))
    report(f"{name}, with {computed / tokens:.0%} of the tokens computed", rates["ours"], rates["theirs"])


def conversations(scratch, options):
    draw = random.Random(0)

    def text(length):
        return "".join(draw.choices(string.ascii_lowercase, k=draw.randint(length // 2, length * 3 // 2)))

    for reasoning in (128, 384):  # bytes, which are the tokens here. The template adds 50 to each question.
        (data := scratch / f"conversations-{reasoning}.jsonl").touch()
        with data.open("a") as file:
            for _ in range(200):
                answers = ({"role": "assistant", "reasoning_content": text(reasoning)} for _ in range(8))
                turns = (({"role": "user", "content": text(16)}, each | {"content": text(96)}) for each in answers)
                print(json.dumps({"messages": [message for turn in turns for message in turn]}), file=file)
        recipe = Recipe(
            # With this vocabulary the output layer has a tenth of the weights, as it has in Qwen3-8B.
            model={"preset": "benchmark", "config": {"vocab_size": 4096}, "tokenizer": "bytes"},
            data={
                "sources": [data],
                "seq_len": 6144,
                "chat_template": str(resources.files("trl") / "chat_templates/qwen3.jinja"),
                "cache": scratch / "cache",
            },
            batch={"global_size": 2},
            parallel={"data": 2},
            train={"iterations": 100, "device": "cpu"},
            run={"dir": scratch / "run"},
        )
        beside_the_other_checkout(f"reasoning of {reasoning} tokens", recipe, scratch, options.against, 2)


def unshared(scratch, options):
    recipe = workload(scratch, packed=True, global_size=2)
    beside_the_other_checkout("packed documents", recipe, scratch, options.against, 16)


def main():
    cases = {each.__name__: each for each in (policy, conversations, unshared)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--settings", nargs="+", default=TRL_SETTINGS)
    parser.add_argument("--against", metavar="CHECKOUT")
    options = parser.parse_args()
    if set(options.cases) - {"policy"} and not options.against:
        parser.error("conversations and unshared need --against")
    os.environ.setdefault("PACKTRAIN_MATMUL", "torch")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    for case in options.cases:
        with tempfile.TemporaryDirectory() as scratch:
            cases[case](Path(scratch), options)


if __name__ == "__main__":
    main()
