import pytest


@pytest.fixture
def recipe(make_recipe, odd_llama):
    """A recipe without sources, for a Trainer."""
    model = {"source": odd_llama, "tokenizer": "bytes"}
    return make_recipe(model=model, data={"seq_len": 37}, train={"device": "cpu"}, batch={}, objective="policy")
