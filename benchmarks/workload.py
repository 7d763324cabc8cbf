"""The model and the data that the speed benchmarks share."""

import json
from pathlib import Path

import numpy as np

from packtrain import Recipe
from packtrain_models.families.presets import PRESETS

SEQ_LEN = 1024
SHAPES = PRESETS | {
    "gemma3-270m": {
        "model_type": "gemma3_text",
        "vocab_size": 262144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "sliding_window": 512,
    },
    # The benchmark model's active size, in 4 of 32 experts.
    "benchmark-moe": PRESETS["benchmark"]
    | {"model_type": "mixtral", "num_local_experts": 32, "num_experts_per_tok": 4, "intermediate_size": 344},
}


def workload(scratch, preset="benchmark", packed=False, global_size=8, implementation="auto"):
    """A recipe at default settings, on random ids: documents of one sample each, or `packed` of about 128 tokens."""
    from tests.support.reference import make_model

    model, data = Path(scratch) / preset, Path(scratch) / f"{preset}-{packed}.jsonl"
    if not model.exists():
        make_model(model, SHAPES[preset])
    draw = np.random.default_rng(0)
    lengths = (
        [64 + length * sign for length in draw.integers(0, 64, 1024) for sign in (1, -1)] if packed else [960] * 256
    )
    rows = (draw.integers(0, SHAPES[preset]["vocab_size"], 64 + length).tolist() for length in lengths)
    data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return Recipe(
        model={"source": model, "tokenizer": "bytes", "implementation": implementation},
        data={"sources": [data], "seq_len": SEQ_LEN, "cache": Path(scratch) / "cache"},
        batch={"global_size": global_size},
        parallel={"data": min(global_size, 2)},
        optim={"schedule": "constant", "warmup": 0},
        train={"iterations": 100, "device": "cpu", "hang_timeout": 3600},
        run={"dir": Path(scratch) / "run"},
    )
