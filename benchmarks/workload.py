"""The model and the data that the speed benchmarks share."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

from packtrain import Recipe, Run
from packtrain_models.presets import PRESETS

SEQ_LEN = 1024


def workload(scratch, preset="benchmark", packed=False, global_size=8):
    """A recipe at default settings, on random ids: documents of one sample each, or `packed` of about 128 tokens."""
    from tests.support.reference import make_model

    model, data = Path(scratch) / preset, Path(scratch) / f"{preset}-{packed}.jsonl"
    if not model.exists():
        make_model(model, PRESETS[preset])
    draw = np.random.default_rng(0)
    lengths = (
        [64 + length * sign for length in draw.integers(0, 64, 1024) for sign in (1, -1)] if packed else [960] * 256
    )
    rows = (draw.integers(0, PRESETS[preset]["vocab_size"], 64 + length).tolist() for length in lengths)
    data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return Recipe(
        model={"source": model, "tokenizer": "bytes"},
        data={"sources": [data], "seq_len": SEQ_LEN, "cache": Path(scratch) / "cache"},
        batch={"global_size": global_size},
        parallel={"data": 2},
        optim={"schedule": "constant", "warmup": 0},
        train={"iterations": 3, "device": "cpu"},
        run={"dir": Path(scratch) / "run"},
    )


def packtrain_train(recipe, scratch, environment=None):
    """The records of the real command, in a run folder that is emptied afterwards."""
    path = Path(scratch) / "recipe.yaml"
    path.write_text(recipe.to_yaml())
    subprocess.run(
        [sys.executable, "-m", "packtrain", "train", path], check=True, stdout=subprocess.DEVNULL, env=environment
    )
    run = Run(recipe.run.dir)
    records = run.metrics()
    run._folder.place.remove()
    return records


def spread(values, digits=0):
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f}-{max(values):.{digits}f})"
