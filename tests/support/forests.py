"""Random token sequences that share prefixes at several depths."""

import random

import torch

from packtrain_models.batch_builder import build_batch
from packtrain_models.batch_forest import share_prefixes
from tests.support.conversations import EACH, END, PROMPT

# Like Qwen3's, this template drops the reasoning of earlier answers, which is here the text before a bar.
REWRITES = EACH + "{{ m.role }}: {{ m.content if loop.last else m.content.split('|')[-1] }}" + END + PROMPT


def random_forest(seed, count, longest, alphabet=range(257)):
    """Return lists of tokens. Most continue a part of an earlier one, and some repeat it or end within it."""
    draw = random.Random(seed)
    sequences = []
    for _ in range(count):
        earlier = draw.choice(sequences[-4:]) if sequences and draw.random() < 0.9 else []
        kept = earlier[: draw.choice([len(earlier), draw.randint(len(earlier) // 2, len(earlier))])]
        room = longest - len(kept)
        added = (
            draw.randint(room // 2, room) if len(kept) < 9 else draw.choice([0, min(1, room), draw.randint(0, room)])
        )
        sequences.append(kept + draw.choices(alphabet, k=added))
    return sequences


def forest_of_rollouts(seed, count, longest=37):
    """Return rollouts in which several rows train the same shared tokens, each with its own numbers."""
    draw = random.Random(seed)
    return [
        {
            "input_ids": ids,
            "loss_mask": [0, *(int(draw.random() < 0.6) for _ in ids[2:]), 1],
            "advantages": [draw.gauss(0, 1) for _ in ids],
            "logprobs": [draw.gauss(-5.6, 0.3) for _ in ids],
        }
        for ids in random_forest(seed, count, longest)
    ]


def whole_batch(sequences):
    tokens = torch.tensor([[token for each in sequences for token in each]])
    return build_batch(tokens, tokens, torch.cat([torch.arange(len(each)) for each in sequences])[None])


def forest_batch(sequences, multiple=1):
    return share_prefixes(whole_batch(sequences), 0, multiple)
