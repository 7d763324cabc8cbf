import pytest

from packtrain.data.prepare import prepare_data
from packtrain.data.samples import Samples


@pytest.fixture
def prepare(make_recipe):
    def prepare(*sources, vocab=50_000, **overrides):
        return prepare_data(make_recipe(data__sources=list(sources), **overrides), vocab)

    return prepare


def epoch(data):
    return Samples(data.plan, data.root).train(range(sum(packing.samples for packing in data.plan.train)))


def texts(rows):
    """Of documents that each fit in a sample and were tokenised as bytes."""
    ids = rows.input_ids.tolist()
    pieces = (ids[n][each.start : each.start + each.length] for n, row in enumerate(rows.documents) for each in row)
    return sorted(bytes(token for token in piece if token < 256).decode() for piece in pieces)
