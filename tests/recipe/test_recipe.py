import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain import InputError, Recipe
from packtrain.layout.memory import micro_size, rank_memory
from packtrain.layout.ranks import Layout, describe_batch, micro_batches
from packtrain.model.files import model_config
from packtrain.recipe.learning import Optim
from packtrain.recipe.schedule import learning_rate
from tests.support.installs import ROOT

CLEAN = """model:
  preset: tiny
data:
  sources:
    - {path: größe.jsonl, field: no}
optim: {lr: 3e-4}
train:
  iterations: 10
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "r.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Recipe.load(tmp_path / "r.yaml", overrides)

    return load


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"), CLEAN.encode("utf-16"), CLEAN.encode("utf-16-be"), CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", " \t\n\n"), f"---\n{CLEAN}...\n", CLEAN.replace("preset", "Preset"),
        CLEAN.replace("10", '"10"'), CLEAN.replace("10", "1e1"), CLEAN + "batch:\n",
        CLEAN.replace(": ", ":\xa0").replace("  ", "\xa0\xa0"),
        CLEAN.replace("{lr: 3e-4}", "{<<: &base {lr: 1}, lr: 0.0003}"),
    ],
)  # fmt: skip
def test_a_recipe_means_the_same_however_it_was_saved(load, saved):
    recipe = load(saved)
    assert recipe == load(CLEAN)
    assert (recipe.optim.lr, recipe.data.sources[0].field, recipe.train.iterations) == (3e-4, "no", 10)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("iterations", "iteratoins"),
         r"r.yaml, line 8: train.iteratoins: unknown key; did you mean iterations"),
        (CLEAN.replace("field", "feild"), r"line 5: data.sources.0.feild: unknown key; did you mean field"),
        (CLEAN + "optim: {}", r"line 9: the key optim is repeated from line 6"),
        (CLEAN.replace("10", "ten"), r"line 8: train.iterations: must be a valid integer \(found 'ten'\)"),
        (CLEAN.replace("10", "true"), r"line 8: train.iterations: must be a number"),
        (CLEAN.replace("  preset", "\tpreset"), r"line 2: .*a tab"),
        (CLEAN.split("train")[0], r"train: is missing; add train.iterations"),
        (CLEAN.replace("  preset: tiny\n", ""), r"line 1: model: is missing"),
        (CLEAN + "parallel: {data: [4, 2]}", r"line 9: parallel: .*use \[2, 4\]"),
        (CLEAN + "parallel: {pipeline: 2, zero: 3}", r"use parallel.zero=1"),
        (CLEAN + "parallel: {data: 64}", r"64 replicas but batch.global_size is 32"),
        (CLEAN.encode("cp1252"), r"line 5: this is not UTF-8"),
        ("", r"must hold keys"),
    ],
)  # fmt: skip
def test_a_mistake_is_named_with_its_line_and_its_fix(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 100_000, "nesting is deeper than 32"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30)), "aliases expand"),
        ("a: &a [*a]", "aliases expand"),
        ("#" * (2 << 20), "larger than 1 MiB"),
    ],
    ids=["deep", "wide", "circular", "large"],
)
def test_a_recipe_past_a_limit_is_refused(load, text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_overrides_take_yaml_values_and_list_positions(load):
    recipe = load(
        CLEAN, "parallel.data=[1, 3]", "data.sources.0.weight=2", "train.epochs=1.5", "model.config.rope_theta=1e5"
    )
    assert (recipe.parallel.replicas, recipe.data.sources[0].weight) == ((1, 3), 2)
    assert (recipe.train.iterations, recipe.train.epochs) == (None, 1.5)
    assert model_config(recipe.model).to_hf()["rope_theta"] == 100_000
    with pytest.raises(InputError, match=r"with its overrides: optim\.rl: unknown key"):
        load(CLEAN, "optim.rl=1")


def test_the_resolved_recipe_loads_as_itself(load):
    recipe = load(CLEAN, "data.sources.0.field='1e3'", "optim.eps=1e-8", 'data.chat_template="{{ a }}\\t\\n b"')
    assert load(recipe.to_yaml()) == recipe


def test_a_relative_path_is_also_looked_for_beside_the_recipe(load, tmp_path):
    (tmp_path / "größe.jsonl").touch()
    assert load(CLEAN).data.sources[0].path == str(tmp_path / "größe.jsonl")


@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 17))
def test_replicas_split_the_global_batch_without_gap_or_overlap(size, replicas, micro):
    plans = [micro_batches(size, replicas, replica, micro) for replica in range(replicas)]
    assert [row for plan in plans for rows in plan for row in rows] == list(range(size))
    assert len({len(plan) for plan in plans}) == 1
    assert max(len(rows) for plan in plans for rows in plan) <= micro


def test_the_batch_is_spelled_out():
    assert describe_batch(256, 8, 2) == "global batch 256 = micro 2 x accumulation 16 x replicas 8"
    assert describe_batch(7, 3, 2).endswith("accumulation 2 x replicas 3, less 5 left empty")


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [0.5, 1, 1, 1, 1]), ("linear", [0.5, 1, 0.55, 0.2125, 0.1]), ("cosine", [0.5, 1, 0.55, 0.13425, 0.1]),
     ("wsd", [0.5, 1, 1, 0.55, 0.1])],
)  # fmt: skip
def test_schedules_warm_up_and_decay(schedule, rates):
    optim = Optim(lr=1, warmup=2, schedule=schedule)
    assert [learning_rate(optim, n, 10) for n in (1, 2, 6, 9, 10)] == pytest.approx(rates, abs=1e-5)


@pytest.mark.parametrize("name", ["llama2-7b-tp4-dp2", "llama2-7b-tp1-dp8", "llama2-13b"])
def test_the_large_recipes_fit_their_gpus_by_the_estimate(name):
    recipe = Recipe.load(name)
    config, layout = (
        model_config(recipe.model),
        Layout(recipe.parallel.tensor, recipe.parallel.pipeline, recipe.parallel.replicas[0]),
    )
    micro = micro_size(recipe, config, layout, "cuda", 2, 80e9, capability=9)
    assert rank_memory(recipe, config, layout, micro, "cuda", 2, capability=9).total < 72e9
    assert micro >= micro_size(recipe, config, layout, "cuda", 2, 20e9, capability=9) >= 1


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))])
def test_the_manual_names_only_real_keys_and_its_reference_has_them_all(page):
    sections = {
        name: section
        for name, section in Recipe.load("smollm2-grpo", ["lora={}"])
        if name not in ("defaults_version", "seed", "phases")
    }
    keys = {f"{name}.{key}" for name, section in sections.items() for key in section.model_dump()}
    named = set(re.findall(rf"`((?:{'|'.join(sections)})\.\w+)", (ROOT / page).read_text())) - {"run.json"}
    assert named == keys if page == "docs/recipe-keys.md" else named <= keys
