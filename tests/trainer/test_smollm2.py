"""Training from real weights. The fine-tuning guide's test has the chat model."""

import pytest
import torch

from packtrain import Recipe
from packtrain.data.order.samples import Samples
from packtrain.metrics.log import Log
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.tools import data
from tests.support import reference

pytestmark = [pytest.mark.hub, pytest.mark.slow]


def test_smollm2_starts_at_transformers_loss_learns_and_exports(bare, tmp_path):
    from transformers import AutoTokenizer

    shorter = {"train.iterations": 4, "data.seq_len": 64, "data.validation": 0, "run.dir": tmp_path / "run"}
    recipe = Recipe.load("smollm2-finetune", shorter)
    result, run = bare.run(recipe)
    rows = data.whole_batch(*data.global_batch(recipe, 1))
    losses = []
    for folder in (recipe.model.source, run.export(tmp_path / "model")):
        total, count = reference.summed_loss(reference.load(folder), rows.input_ids, rows.labels, rows.position_ids)
        losses.append(total.item() / count)
    assert (result["tp"][0], result["loss"][0]) == (2, pytest.approx(losses[0], rel=1e-5))
    assert losses[1] < 0.9 * losses[0]
    assert AutoTokenizer.from_pretrained(tmp_path / "model").eos_token == "<|endoftext|>"


def test_the_base_model_learns_an_answer_through_chatml_and_stops_by_itself(bare, make_recipe, tmp_path):
    from transformers import AutoTokenizer

    question, answer = "Who keeps the light?", "Old Marrow keeps it."
    (path := tmp_path / "chat.csv").write_text(f"question,answer\n{question},{answer}\n")
    data = {"sources": [path], "seq_len": 32, "chat_template": "chatml"}
    optim = {"lr": 3e-4, "warmup": 0, "schedule": "constant"}
    recipe = make_recipe(
        model={"source": "HuggingFaceTB/SmolLM2-135M"}, data=data, optim=optim, batch={"global_size": 1}
    )
    folder = bare.run(recipe.override({"train.iterations": 12}))[1].export(tmp_path / "model")
    tokenizer, asked = AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": question}]
    ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    said = reference.load(folder).generate(**ids, max_new_tokens=40, do_sample=False)[0, ids["input_ids"].shape[1] :]
    assert tokenizer.decode(said) == f"{answer}<|im_end|>"


@pytest.mark.soak
def test_the_chat_model_learns_in_four_bits_and_its_export_scores_as_the_run_did(bare, tmp_path):
    settings = {"model.quantize": "nf4", "train.iterations": 10, "train.validate_every": 5, "run.dir": tmp_path / "run"}
    recipe = Recipe.load("smollm2-lora", settings | {"defaults_version": 1})  # which may validate on what it trains
    recipe = recipe.override({"data.validation": [recipe.data.sources[0].path], "train.validate_samples": 4})
    result, run = bare.run(recipe)
    rows = Samples(result.prepared.data.plan, result.prepared.data.root).validation(range(4))
    losses = []
    for name, original in (("trained", False), ("original", True)):
        model = reference.load(run.export(tmp_path / name, "bf16", original_base=original))
        with torch.no_grad():
            total, count = reference.summed_loss(model, rows.input_ids, rows.labels, rows.position_ids)
        losses.append(total.item() / count)
    first, last = result["loss"][0], result.records[-1]["validation_loss"]
    print(f"the first loss is {first} and the last validation loss {last}; the exports score {losses}")
    assert last < 0.7 * first
    assert losses[0] == pytest.approx(last, rel=0.01)


@pytest.mark.parametrize(("name", "tokens"), [("SmolLM2-135M", ["<|im_end|>"]), ("SmolLM2-135M-Instruct", [])])
def test_only_the_base_model_needs_the_row_of_its_end_of_turn_trained(make_recipe, tmp_path, name, tokens):
    (path := tmp_path / "chat.csv").write_text("question,answer\nWho keeps the light?,Old Marrow keeps it.\n")
    data = {"sources": [path], "seq_len": 32, "chat_template": "chatml"}
    recipe = make_recipe(model={"source": f"HuggingFaceTB/{name}"}, data=data, lora={}, batch={"global_size": 1})
    prepared = PreparedRun.prepare(recipe, Log(quiet=True))
    assert list(map(prepared.data.codec.tokenizer.id_to_token, prepared.config.kept_tokens)) == tokens
