import json
import math
import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from packtrain import Recipe
from packtrain.layout.ranks import Layout
from packtrain.recipe.paths import shipped_recipes
from tests.support import reference


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train quikstart", "did you mean quickstart?"),
        ("train quickstart parallel.tensr=2", "parallel.tensr: unknown key; did you mean tensor?"),
        ("train quickstart parallel.tensor=5", "parallel.tensor is 5 but the model's num_attention_heads is 4; use 4"),
        ("train quickstart parallel.pipeline=3", "the model has 2 layers; use 2"),
        ("train quickstart data.sources=nothing/*.jsonl", "data.sources.0.path: nothing/*.jsonl matches no file"),
        ("train quickstart model.config.vocab_size=200", "token id 256 is beyond the model's vocabulary of 200"),
        ("train quickstart model.source=./nowhere", "model.source: ./nowhere is not a folder"),
        ("train quickstart run.dir=/proc/run", "run.dir /proc/run cannot be written"),
        ("train quickstart run.dir=s3://key:secret@bucket/run", "a URI holds credentials"),
        ("train quickstart seed", "must be KEY=VALUE"),
        ("export nowhere out", "is not a run folder"),
    ],
)
def test_bad_input_gets_one_message_and_leaves_nothing(packtrain, tmp_path, arguments, message):
    status, out, err = packtrain(*arguments.split())
    assert (status, out, err.count("\n"), list(tmp_path.iterdir())) == (2, "", 1, [])
    assert message in err


def test_data_show_prints_the_batch_as_json_or_with_its_origins(packtrain, tmp_path):
    (tmp_path / "a.txt").write_text("\nhi\x1b[2J\n")
    overrides = "data.sources=a.txt", "data.seq_len=9", "batch.global_size=2", "data.validation=0"
    status, out, _ = packtrain("data", "show", "quickstart", *overrides, "--iteration", "1000000000", "--json")
    assert (status, json.loads(out)) == (
        0,
        {
            "input_ids": [[104, 105, 27, 91, 50, 74, 256, 0, 0]] * 2,
            "labels": [[105, 27, 91, 50, 74, 256, -100, -100, -100]] * 2,
            "position_ids": [[0, 1, 2, 3, 4, 5, 6, 0, 1]] * 2,
        },
    )
    assert (
        "a.txt, line 2 (7 tokens)\nh⟦i\\x1b[2J<|endoftext|>⟧\n"
        in packtrain("data", "show", "quickstart", *overrides)[1]
    )
    assert "1 documents, 7 tokens, lengths 7 to 7" in packtrain("data", "prepare", "quickstart", *overrides)[1]


def test_a_run_is_exported_scored_and_sampled(packtrain, bare, make_recipe, corpus, tmp_path):
    from transformers import AutoTokenizer

    from packtrain.data.order.samples import Samples

    result, run = bare.run(make_recipe())
    assert packtrain("export", run.dir, "model")[0] == 0
    assert "is not empty" in packtrain("export", run.dir, "model")[2]
    assert AutoTokenizer.from_pretrained("model")("größe\n").input_ids == list("größe\n".encode())
    plan = result.prepared.data.plan
    rows = Samples(plan, result.prepared.data.root).train(range(plan.phases[0].train[0].samples))
    total, count = reference.summed_loss(reference.load("model"), rows.input_ids, rows.labels, rows.position_ids)
    for target in ((run.dir, corpus, "parallel.tensor=2"), ("model", corpus, "data.seq_len=37", "train.exact=true")):
        score = json.loads(packtrain("eval", *target, "--json")[1])
        assert (score["tokens"], score["loss"]) == (count, pytest.approx(total.item() / count, rel=1e-5))
    sampled = [packtrain("generate", target, "1", "--max-tokens", 9, "--json")[1] for target in (run.dir, "model")]
    assert sampled[0] == sampled[1]
    assert json.loads(sampled[0])["text"]
    Path("prompts.txt").write_text("2 rank\n1\n")
    answers = packtrain("generate", "model", "--prompts", "prompts.txt", "--max-tokens", 9, "--json")[1].splitlines()
    assert json.loads(answers[1]) == {"prompt": "1", **json.loads(sampled[0])}
    Path("words.jsonl").write_text('{"prompt": "1 pack", "choices": ["QQQ", "a"], "answer": 1}')
    assert "task words: 100.0% of 1" in packtrain("eval", run.dir, "--task", "words.jsonl")[1]


@pytest.mark.slow
# A recipe with rollouts needs samplers, and so a cluster. Its guide runs it. Those on images need a model with a tower.
@pytest.mark.parametrize(
    "name", [name for name in shipped_recipes() if not (Recipe.load(name).rollouts or Recipe.load(name).model.vision)]
)
def test_every_shipped_recipe_runs_with_its_model_shrunk(bare, name, tmp_path):
    small = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 8, "num_hidden_layers": 4}
    shipped = Recipe.load(name)
    model = {"preset": "tiny-moe" if shipped.parallel.expert > 1 else "tiny", "quantize": shipped.model.quantize}
    overrides = {"model": model | {"config": small}, "data.seq_len": 64, "train.iterations": 2}
    recipe = Recipe.load(name, overrides | {"data.validation": 0, "data.overlong": "truncate", "run.dir": tmp_path})
    on_pairs = recipe.objective.kind in ("dpo", "reward")
    recipe = recipe.override({"data.seq_len": 192} if on_pairs else {})
    # As many ranks as a small machine holds: the groups and stages stay, and replicas give way.
    parallel = recipe.parallel
    replicas = max(1, min(parallel.replicas[0], 8 // Layout.of(parallel, 1).world_size))
    sizes = {"parallel.data": 2, "parallel.expert": 2} if parallel.expert > 1 else {"parallel.data": replicas}
    result = bare.train(recipe.override(sizes | {"batch.global_size": 8}))
    untrained = math.log(2 if on_pairs else 257)
    assert result["loss"] == pytest.approx([untrained, untrained], rel=0.05)


def test_the_versions_are_printed_without_loading_their_packages():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "packtrain", "--version"], capture_output=True, text=True
    )
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["packtrain", "torch", "ray", "deepspeed"]
    assert f"torch {metadata.version('torch')}" in done.stdout
    assert not {"torch", "ray"} & {line.split()[-1] for line in done.stderr.splitlines()}


def test_help_and_the_import_load_neither_torch_nor_ray():
    code = "import sys, packtrain.cli.main; packtrain.Recipe, packtrain.Run, packtrain.train; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "ray", "transformers"} & set(loaded)


def test_an_address_with_no_cluster_behind_it_is_refused(packtrain, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("RAY_ADDRESS", address := f"127.0.0.1:{deaf.getsockname()[1]}")
        status, _, errors = packtrain("train", "quickstart")
    assert (status, f"RAY_ADDRESS leads to {address}, where no Ray cluster answers" in errors) == (2, True)
