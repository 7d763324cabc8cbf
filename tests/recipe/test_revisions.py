"""A hub model is held to one commit. The hub here is its own cache, read offline."""

import json

import pytest
from huggingface_hub import constants

from packtrain.model.files import model_config, pinned_revisions
from tests.support.tiny_models import ODD_LLAMA

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def move_main(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def move_main(commit, layers):
        for name, text in (
            ("refs/main", commit),
            (f"snapshots/{commit}/config.json", json.dumps(ODD_LLAMA | {"num_hidden_layers": layers})),
        ):
            (path := tmp_path / "models--team--llama" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)

    return move_main


def test_a_continuation_uses_the_commit_that_the_run_began_with(make_recipe, move_main):
    recipe = make_recipe(model={"source": "team/llama", "tokenizer": "bytes"})
    move_main(OLD, layers=2)
    first = recipe.override(pinned_revisions(recipe, None))
    move_main(NEW, layers=3)
    continued = recipe.override(pinned_revisions(recipe, first))
    assert (continued.model.revision, model_config(continued.model).num_hidden_layers) == (OLD, 2)
    assert pinned_revisions(recipe, None) == {"model.revision": NEW}
    assert continued.override({"model.source": "team/other"}).model.revision is None
