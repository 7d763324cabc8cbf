"""A corpus of which one batch is noise."""

import json
import random

import numpy as np
import xxhash

from packtrain.data.order.samples import Samples
from packtrain.data.order.shuffling import scramble, shuffled
from packtrain.data.prepare import prepare_data


def poisoned(recipe, iteration, folder):
    """The recipe, on documents of one sample each. Those of this iteration are ids that no other document has."""
    size, length, draw = recipe.batch.global_size, recipe.data.seq_len, random.Random(0)
    count, path = size * recipe.train.iterations, folder / "poisoned.jsonl"
    # Documents lie in the order of their hashes, which is even. So each place can be given a document of its kind.
    bad = {shuffled(index, count, recipe.seed, 0, 0) for index in range((iteration - 1) * size, iteration * size)}
    documents = {}
    while len(documents) < count:
        missing = {place in bad for place in range(count) if place not in documents}
        is_noise, first = draw.choice(sorted(missing)), draw.randrange(8)
        ids = [
            draw.randrange(100, 256) if is_noise else 2 * (first + n) % 16 + draw.randrange(2) for n in range(length)
        ]
        key = scramble(xxhash.xxh3_64_intdigest(np.array(ids, np.uint32).data))
        if ((place := key * count >> 64) in bad) == is_noise:
            documents.setdefault(place, ids)
    path.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents.values()))
    recipe = recipe.override({"data.sources": [path]})
    data = prepare_data(recipe, 263)
    assert Samples(data.plan, data.root).train(data.plan.phase(iteration).samples(iteration)).input_ids.min() >= 100
    return recipe
