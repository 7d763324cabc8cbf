import pytest

from packtrain.data.prepare import prepare_data
from packtrain.data.report import describe_batch
from tests.support.containers import save
from tests.support.prepared_data import epoch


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
