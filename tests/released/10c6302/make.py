"""Writes the files beside it. Run it with the release that its folder is named after, not with today's code:

git worktree add /tmp/release 10c6302
PYTHONPATH=/tmp/release/platform:/tmp/release/models:. python tests/released/10c6302/make.py
"""

import io
import json
import os
import random
import shutil
import tempfile
from pathlib import Path

import packtrain
from packtrain_models.layers.output import Answers
from tests.support.reference import make_model
from tests.support.release_pins import PORTABLE_BITS, hide_the_host, public_names, results, train_until

HERE = Path(__file__).parent
SCRATCH = Path(tempfile.gettempdir(), "packtrain-release")  # the tests replace this path in the runs' recipes
MODEL = {
    "model_type": "llama",
    "vocab_size": 263,
    "hidden_size": 8,
    "intermediate_size": 11,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "tie_word_embeddings": True,
    "initializer_range": 0.2,
}
EXPERTS = {"model_type": "mixtral", "num_local_experts": 3, "num_experts_per_tok": 2, "num_key_value_heads": 2}
ROWS_IN_A_STEP, STORED_STEPS, ITERATIONS = 3, 5, 8


def write_inputs():
    draw, words = random.Random(0), ["pack", "train", "rank", "group", "replica", "layout", "a"]
    texts = ({"text": f"{n} " + " ".join(draw.choices(words, k=draw.choice([1, 3])))} for n in range(31))
    pairs = ({"prompt": f"{n}+1?", "chosen": str(n + 1), "rejected": "no" * (1 + n % 3)} for n in range(24))
    for name, records in (("corpus", texts), ("pairs", pairs)):
        (SCRATCH / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    make_model(SCRATCH / "base", MODEL)
    make_model(SCRATCH / "larger", MODEL | {"num_hidden_layers": 2}, seed=1)


def recipes():
    base = packtrain.Recipe(
        model={"source": SCRATCH / "base", "tokenizer": "bytes"},
        data={"sources": [SCRATCH / "corpus.jsonl"], "seq_len": 37, "validation": 0.1},
        batch={"global_size": 3, "micro_size": 2},
        optim={"lr": 3e-3, "warmup": 2, "clip": 0.5, "eps": 1e-6},
        train={"iterations": ITERATIONS, "device": "cpu", "validate_every": 4},
        checkpoint={"keep": 1},
        track={"tensorboard": False},
    )
    exact = {"train.exact": True, "train.digest_every": 1}
    distill = {"objective": {"kind": "distill", "teacher": SCRATCH / "larger", "top_k": 3, "temperature": 2}}
    dpo = {"objective": "dpo", "data.sources": SCRATCH / "pairs.jsonl", "data.seq_len": 90}
    runs = {
        "experts": {"model": {"config": MODEL | EXPERTS, "tokenizer": "bytes"}, "moe.balance": "global"}
        | {"parallel": {"data": 2, "expert": 2}},
        "four-bits": {"model.quantize": "nf4", "lora": {"rank": 2}},
        "muon": {"optim.kind": "muon"},
        "teacher": distill,
        "exact-teacher": distill | exact,
        "exact-dpo": dpo | exact,
        "trainer": dpo | {"data.sources": [], "data.validation": 0},
    }
    return {name: base.override(changes | {"run.dir": SCRATCH / name}) for name, changes in runs.items()}


def step_until(recipe, last):
    rows = [json.loads(line) for line in (SCRATCH / "pairs.jsonl").read_text().splitlines()]
    with packtrain.Trainer(recipe, log=io.StringIO()) as trainer:
        while trainer.iteration < last:
            trainer.step(rows[trainer.iteration * ROWS_IN_A_STEP :][:ROWS_IN_A_STEP])
    return trainer.run


def main():
    SCRATCH.mkdir()
    os.environ.update(PORTABLE_BITS, PACKTRAIN_CACHE=str(SCRATCH / "cache"))
    write_inputs()
    runs = recipes()
    trainer = runs.pop("trainer")
    for recipe in runs.values():
        train_until(recipe, 3)
    step_until(trainer, STORED_STEPS)
    shutil.copytree(SCRATCH, HERE, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.lock", "*.log", "cache"))
    hide_the_host(HERE)
    finished = {name: packtrain.train(SCRATCH / name, log=io.StringIO()) for name in runs}
    finished["trainer"] = step_until(trainer, ITERATIONS)
    released = {"runs": {name: results(run.metrics()) for name, run in finished.items()}, **public_names(Answers)}
    (HERE / "released.json").write_text(json.dumps(released))
    shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main()
