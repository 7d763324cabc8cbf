"""What the checks share: the ranks, the recipes, and the file that each figure goes to as soon as it is measured."""

import functools
import json
import time
from pathlib import Path

import numpy as np

from packtrain import Recipe
from packtrain.node.messages import Done
from packtrain.trainer.kernel_trials import tried_fast_paths
from tests.support.bare import Bare

# Heads of 64, so that flash attention takes them; grouped queries; and a vocabulary and an MLP that are prime.
SMALL = {
    "model_type": "llama",
    "vocab_size": 1009,
    "hidden_size": 256,
    "intermediate_size": 509,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}


def relative(values, references):
    return max(abs(value / reference - 1) for value, reference in zip(values, references, strict=True))


def report_the_fast_paths(link, launch, spec):
    """A rank that only makes its trials, and sends the fast paths that have passed."""
    link.send(tried_fast_paths(launch.plan, spec, link))
    link.send(Done(0))


class Bench:
    def __init__(self, name, device, shrunk, scratch):
        self.device, self.shrunk, self.scratch, self.found = device, shrunk, Path(scratch), {}
        self._result = self.scratch / f"{name}.json"

    def store(self, **figures):
        self.found |= figures
        (draft := self._result.with_suffix(".tmp")).write_text(json.dumps(self.found))
        draft.replace(self._result)

    @functools.cached_property
    def ranks(self):
        return Bare(self.device)

    def recipe(self, model, lengths, seq_len, batch):
        draw, data = np.random.default_rng(0), self.scratch / f"ids-{seq_len}-{len(lengths)}.jsonl"
        rows = ({"input_ids": draw.integers(0, SMALL["vocab_size"], length).tolist()} for length in lengths)
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return Recipe(
            model=model | {"tokenizer": "bytes"},
            data={"sources": [data], "seq_len": seq_len, "cache": self.scratch / "cache"},
            batch=batch,
            optim={"lr": 3e-4, "schedule": "constant", "warmup": 0, "eps": 1e-6},
            train={"iterations": 8, "precision": "bf16", "compile": not self.shrunk},
            run={"dir": self.scratch / f"run-{time.time_ns()}"},
        )

    def packed_recipe(self, model):
        lengths = np.random.default_rng(1).integers(2, 200, 200)
        return self.recipe(model, lengths, 64 if self.shrunk else 256, {"global_size": 5, "micro_size": 2})

    def large_recipe(self, packed=False):
        """Llama 3.2 1B's shape, on one document a sample or on documents of an eighth of one on average."""
        model, seq_len, size = ({"config": SMALL}, 128, 4) if self.shrunk else ({"preset": "llama3.2-1b"}, 4096, 16)
        lengths = np.random.default_rng(2).integers(2, seq_len // 4, 32 * size) if packed else [seq_len] * 4 * size
        return self.recipe(model, lengths, seq_len, {"global_size": size, "micro_size": 2 if self.shrunk else 4})
