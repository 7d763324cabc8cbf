"""Writes the files beside it. Run it with the release that its folder is named after, not with today's code:

git worktree add /tmp/release 2e25653
PYTHONPATH=/tmp/release/platform:/tmp/release/models:. python tests/released/2e25653/make.py
"""

import io
import json
import os
import random
import shutil
import tempfile
from pathlib import Path

import packtrain
from tests.support.cluster import Cluster
from tests.support.reference import make_model
from tests.support.release_pins import PORTABLE_BITS, hide_the_host, public_names, results, train_until

HERE = Path(__file__).parent
SCRATCH = Path(tempfile.gettempdir(), "packtrain-release")  # the tests replace this path in the runs' recipes
MODEL = {
    "model_type": "llama",
    "vocab_size": 263,
    "hidden_size": 16,
    "intermediate_size": 23,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


def write_inputs():
    draw, words = random.Random(0), ["pack", "train", "rank", "group", "replica", "layout", "größe", "a"]
    texts = ({"text": f"{n} " + " ".join(draw.choices(words, k=draw.choice([1, 3, 9])))} for n in range(150))
    pairs = ({"prompt": f"{n}+1?", "chosen": str(n + 1), "rejected": "no" * (1 + n % 3)} for n in range(41))
    for name, records in (("corpus", texts), ("pairs", pairs)):
        (SCRATCH / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    make_model(SCRATCH / "base", MODEL)


def recipes():
    base = packtrain.Recipe(
        model={"source": SCRATCH / "base", "tokenizer": "bytes"},
        data={
            "sources": [{"path": SCRATCH / "corpus.jsonl", "name": "words"}],
            "seq_len": 37,
            "validation": 0.1,
            "cache": SCRATCH / "cache",
        },
        batch={"global_size": 5, "micro_size": 2},
        optim={"lr": 3e-3, "warmup": 2, "clip": 0.5, "eps": 1e-6},
        train={"iterations": 12, "device": "cpu", "validate_every": 4},
        checkpoint={"every": 1, "keep": 1},
        track={"tensorboard": False},
    )
    runs = {
        "lora": {"lora": {"rank": 3}, "parallel.tensor": 2, "data.store": SCRATCH / "store"},
        "dpo": {"objective": "dpo", "data.sources": SCRATCH / "pairs.jsonl", "data.seq_len": 90},
        "steered": {"phases": [{"start": 3, "set": {"batch.global_size": 7}}], "checkpoint.keep_every": 4},
        "exact": {"train.exact": True, "train.digest_every": 1, "parallel": {"tensor": 2, "pipeline": 2}},
    }
    return {name: base.override(changes | {"run.dir": SCRATCH / name}) for name, changes in runs.items()}


def main():
    from packtrain_models.output import Answers

    SCRATCH.mkdir()
    write_inputs()
    runs = recipes()
    with Cluster(environment=PORTABLE_BITS) as cluster:
        cluster.add(4, environment=PORTABLE_BITS)
        os.environ.update(cluster.environment)
        from packtrain.cluster.ray_internals import on_loopback

        with on_loopback():
            for recipe in runs.values():
                train_until(recipe, 5)
            packtrain.Run(SCRATCH / "steered").rollback(4, skip=[[5, 5]])
            train_until(runs["steered"].override({"optim.lr": 1e-3}), 6, accept_changes=True)
            shutil.copytree(SCRATCH, HERE, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.lock", "*.use"))
            finished = {name: packtrain.train(SCRATCH / name, log=io.StringIO()).metrics() for name in runs}
    hide_the_host(HERE)
    released = {
        "runs": {name: results(records) for name, records in finished.items()},
        **public_names(Answers),
    }
    (HERE / "released.json").write_text(json.dumps(released, indent=1))
    shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main()
