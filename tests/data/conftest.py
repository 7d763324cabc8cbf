import pytest

from packtrain.data.order.samples import Samples
from packtrain.data.prepare import prepare_data
from packtrain.data.report import describe_batch
from tests.data.containers import save


@pytest.fixture
def prepare(make_recipe):
    def prepare(*sources, vocab=50_000, **overrides):
        return prepare_data(make_recipe(data__sources=list(sources), **overrides), vocab)

    return prepare


@pytest.fixture
def shown(prepare, tmp_path):
    """Each document that the records become, with ⟦ ⟧ around what is trained and $ for the end token."""

    def shown(*records, container="jsonl", template=None, columns=(), **overrides):
        source = {"path": save(records, container, tmp_path), "columns": dict(columns)}
        data = prepare(source, **{"data__seq_len": 900, "data__chat_template": template} | overrides)
        shown.report = data.report["sources"][0]
        lines = (line for line in describe_batch(data, [epoch(data)]) if not line.startswith(("== ", "-- ")))
        return sorted(line.replace("<|endoftext|>", "$") for line in lines)

    return shown


def epoch(data):
    return Samples(data.plan, data.root).train(range(sum(packing.samples for packing in data.plan.phases[0].train)))


def texts(rows):
    """Of documents that each fit in a sample and were tokenised as bytes."""
    ids = rows.input_ids.tolist()
    pieces = (ids[n][each.start : each.start + each.length] for n, row in enumerate(rows.documents) for each in row)
    return sorted(bytes(token for token in piece if token < 256).decode() for piece in pieces)
