"""The recipes and the data of the LoRA and DPO benchmarks."""

import json
import string
from pathlib import Path

import numpy as np

from packtrain import Recipe

_TEMPLATE_TOKENS = 40  # room for what the byte tokenizer's template adds to the two sides of a pair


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


def distill_recipe(scratch, model, teacher, seq_len, global_size, iterations):
    """With many more conversations than it trains on, so that its samples are as full as a real run's."""
    recipe = lora_recipe(scratch, model, seq_len, global_size, 20).override({"train.iterations": iterations})
    return recipe.override({"lora": None, "objective": {"kind": "distill", "teacher": teacher}})


def dpo_recipe(scratch, model, seq_len, global_size, iterations):
    """Two pairs fill a sample, so every step has the same number. A prompt is as long as an answer, on average."""
    draw, letters = np.random.default_rng(0), list(string.ascii_letters)
    records = []
    for _ in range(2 * global_size * iterations):
        room = seq_len // 2 - _TEMPLATE_TOKENS
        prompt = int(room * draw.uniform(0.15, 0.35))  # it counts on both sides
        chosen = int((room - 2 * prompt) * draw.uniform(0.3, 0.7))
        lengths = {"prompt": prompt, "chosen": chosen, "rejected": room - 2 * prompt - chosen}
        records.append({key: "".join(draw.choice(letters, length)) for key, length in lengths.items()})
    return _recipe(scratch, "dpo", records, model, seq_len, global_size, iterations, objective="dpo")


def kto_recipe(scratch, model, seq_len, global_size, iterations):
    """Four labelled answers fill a sample. A prompt is as long as its answer, on average, and no two are alike."""
    draw, letters = np.random.default_rng(0), list(string.ascii_letters)
    records = []
    for number in range(4 * global_size * iterations):
        room = seq_len // 4 - _TEMPLATE_TOKENS // 2
        prompt = int(room * draw.uniform(0.3, 0.7))
        texts = ("".join(draw.choice(letters, length)) for length in (prompt, room - prompt))
        records.append(dict(zip(("prompt", "completion"), texts, strict=True)) | {"label": number % 2 == 0})
    return _recipe(scratch, "kto", records, model, seq_len, global_size, iterations, objective="kto")
