"""Writes the files beside it. Run it with the release that its folder is named after, not with today's code:

git worktree add /tmp/release 1e8d51e
PYTHONPATH=/tmp/release/platform:/tmp/release/models python tests/released/1e8d51e/make.py
"""

import json
import random
import re
import shutil
import socket
import tempfile
from pathlib import Path

import typer

import packtrain
from packtrain.cli.main import app

HERE = Path(__file__).parent
SCRATCH = Path(tempfile.gettempdir(), "packtrain-release")  # the tests replace this path in the run's recipe
MODEL = {
    "vocab_size": 263,
    "hidden_size": 16,
    "intermediate_size": 23,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


def stop_midway(record):
    if record["iteration"] == 6:
        raise packtrain.StopRun


def flags(command, name="packtrain"):
    found = {name: sorted(option for each in command.params for option in (*each.opts, *each.secondary_opts))}
    for child, subcommand in getattr(command, "commands", {}).items():
        found |= flags(subcommand, f"{name} {child}")
    return found


def main():
    SCRATCH.mkdir()
    draw, words = random.Random(0), ["pack", "train", "rank", "group", "replica", "layout", "größe", "a"]
    texts = [f"{n} " + " ".join(draw.choices(words, k=draw.choice([1, 3, 9]))) for n in range(150)]
    (SCRATCH / "corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    recipe = packtrain.Recipe(
        model={"config": MODEL},
        data={"sources": [SCRATCH / "corpus.jsonl"], "seq_len": 37, "validation": 0.1, "cache": SCRATCH / "cache"},
        batch={"global_size": 7, "micro_size": 2},
        parallel={"tensor": 2, "data": 2, "zero": 2},
        optim={"lr": 3e-3, "warmup": 2, "clip": 0.5, "eps": 1e-6},
        train={"iterations": 24, "device": "cpu", "validate_every": 4},
        run={"dir": SCRATCH / "run"},
    )
    packtrain.train(recipe, callbacks=[stop_midway])
    for event_file in (SCRATCH / "run/tensorboard").iterdir():  # its name holds the host's
        event_file.rename(event_file.with_name(event_file.name.replace(socket.gethostname(), "host")))
    for text_file in (SCRATCH / "run/environment.json", SCRATCH / "run/events.jsonl"):
        text_file.write_text(re.sub(r'"host": "[^"]*"', '"host": "host"', text_file.read_text()))
    shutil.copytree(SCRATCH, HERE, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.lock"))
    records = packtrain.train(recipe).metrics()
    schema = packtrain.Recipe.model_json_schema()
    released = {
        "losses": [record["loss"] for record in records],
        "validation_loss": records[-1]["validation_loss"],
        "recipe_keys": {name: list(each["properties"]) for name, each in {"Recipe": schema, **schema["$defs"]}.items()},
        "flags": flags(typer.main.get_command(app)),
        "metric_fields": list(records[-1]),
        "rank_fields": list(records[-1]["ranks"][0]),
    }
    (HERE / "released.json").write_text(json.dumps(released, indent=1))
    shutil.rmtree(SCRATCH)


if __name__ == "__main__":
    main()
