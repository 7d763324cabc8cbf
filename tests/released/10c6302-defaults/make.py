"""Writes the files beside it: runs that rely on each default of the data that has since changed.

Run it with the release that its folder is named after, not with today's code:

git worktree add /tmp/release 10c6302
PYTHONPATH=/tmp/release/platform:/tmp/release/models:. python tests/released/10c6302-defaults/make.py
"""

import io
import json
import random
import shutil
import tempfile
import textwrap
from pathlib import Path

import packtrain
from tests.support.release_pins import hide_the_host, train_until

HERE = Path(__file__).parent
SCRATCH = Path(tempfile.gettempdir(), "packtrain-release")  # the tests replace this path in the runs' recipes
MODEL = {"vocab_size": 263, "hidden_size": 8, "intermediate_size": 7, "num_hidden_layers": 1, "num_attention_heads": 2}
SHARED = {
    "model": {"config": {"model_type": "llama", "tie_word_embeddings": True, **MODEL}, "tokenizer": "bytes"},
    "batch": {"global_size": 5},
    "optim": {"lr": 3e-3, "warmup": 2},
    "train": {"iterations": 8, "device": "cpu", "validate_every": 2},
    "checkpoint": {"keep": 1},
    "track": {"tensorboard": False},
}
DATA = {
    "prose": {"sources": [f"{SCRATCH}/book"], "validation": [f"{SCRATCH}/book/test.txt"], "seq_len": 37},
    "chat": {"sources": [f"{SCRATCH}/chats.jsonl"], "validation": 0.2, "seq_len": 61, "chat_template": "chatml"},
}


def write_inputs():
    draw, words = random.Random(0), ["pack", "train", "rank", "group", "replica", "layout", "a"]

    def sentence():
        return " ".join(draw.choices(words, k=draw.choice([2, 5, 13]))).capitalize() + "."

    (SCRATCH / "book").mkdir(parents=True)
    for name, count in (("train", 40), ("test", 9)):
        (SCRATCH / f"book/{name}.txt").write_text(textwrap.fill(" ".join(sentence() for _ in range(count)), 50))
    chats = ({"prompt": f"{n}{'<|im_end|>' * (n % 2)}?", "completion": sentence()} for n in range(41))
    (SCRATCH / "chats.jsonl").write_text("".join(json.dumps(each) + "\n" for each in chats))
    for name, data in DATA.items():
        (SCRATCH / f"{name}.yaml").write_text(json.dumps(SHARED | {"data": data, "run": {"dir": f"{SCRATCH}/{name}"}}))


def main():
    write_inputs()
    for name in DATA:
        train_until(SCRATCH / f"{name}.yaml", 3)
    shutil.copytree(SCRATCH, HERE, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.lock", "*.log"))
    hide_the_host(HERE)
    finished = {name: packtrain.train(SCRATCH / name, log=io.StringIO()).metrics() for name in DATA}
    losses = {name: [[each["loss"], each.get("validation_loss")] for each in it] for name, it in finished.items()}
    (HERE / "released.json").write_text(json.dumps(losses))
    shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main()
