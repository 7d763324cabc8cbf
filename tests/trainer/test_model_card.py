"""An export's model card."""

import re

from huggingface_hub import ModelCard

from packtrain.recipe.paths import shipped_folder
from packtrain.runs.folder import RunFolder
from packtrain.runs.model_card import model_card
from packtrain.storage.location import Location


def test_it_says_what_was_trained_and_has_no_path_or_secret(bare, make_recipe, odd_llama, preferences, tmp_path):
    recipe = make_recipe(
        model={"source": odd_llama, "tokenizer": "bytes"},
        objective={"kind": "slic:SLiC", "path": shipped_folder()},
        lora={"rank": 3},
        data={"sources": [{"path": preferences, "name": "sums"}], "seq_len": 90},
        train__iterations=1,
    )
    result, run = bare.run(recipe)
    card = ModelCard.load(run.export(tmp_path / "adapter", adapter=True) / "README.md")
    assert (card.data.library_name, card.data.base_model) == ("peft", None)
    assert all(text in card.text for text in (odd_llama.name, "`slic:SLiC` with LoRA", "`sums`", "rank: 3"))
    assert not re.search(r"(?<![\w.])/\w", card.text)

    private = {
        "model.source": "org/model",
        "data.sources": [{"path": "s3://me:hunter2@bucket/private/a.jsonl?sig=hunter2", "name": "<b>`x`</b>"}],
        "objective.options": {"api_key": "hunter2", "file": "/home/private/my file.txt"},
    }
    text = model_card(result.checkpoints[1], recipe.override(private), RunFolder(Location.of(run.dir)), False)
    assert (ModelCard(text).data.base_model, re.findall("hunter2|private", text)) == ("org/model", [])
    assert "`` <b>`x`</b> ``" in text
