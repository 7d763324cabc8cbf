"""A recipe means the same after it has been stored and loaded."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from packtrain import InputError, Recipe
from packtrain.recipe import yaml_file
from packtrain.storage.location import Location

AWKWARD = [
    *"aB:,-#'\"\\{[&*!|>%@`~ \t\n\r\xa0\x85\u2028\ufeff\x1a\0ü東🙂",
    *("<<", "null", "True", "1e3", "007", ".inf", "---", ": ", ":\xa0", ",\xa0", "word " * 20),
]
texts = st.lists(st.sampled_from(AWKWARD), min_size=1, max_size=6).map("".join) | st.text(min_size=1, max_size=8)
scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts | st.just("")
values = st.recursive(
    scalars, lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(texts, inner, max_size=3)
)
options = st.dictionaries(texts, values, max_size=3)
sources = st.fixed_dictionaries(
    {"path": texts, "field": texts, "columns": st.dictionaries(texts.filter(str.strip), st.none(), max_size=2)}
)
recipes = st.builds(
    Recipe,
    model=st.fixed_dictionaries({"source": texts, "config": options, "add_tokens": st.lists(texts, max_size=2)}),
    objective=st.fixed_dictionaries({"kind": st.just("own:Loss"), "options": options}),
    optim=st.fixed_dictionaries({"kind": st.just("own:Step"), "options": options, "lr": st.floats(0, 1e30)}),
    data=st.fixed_dictionaries({"sources": st.lists(sources, min_size=1, max_size=2), "chat_template": texts}),
    evaluation=st.fixed_dictionaries({"prompts": st.lists(texts, max_size=2)}),
    train=st.just({"iterations": 9}),
    run=st.fixed_dictionaries({"dir": texts}),
    phases=st.tuples(
        st.fixed_dictionaries(
            {
                "start": st.just(3),
                "set": st.fixed_dictionaries({"model.config.rope_scaling": st.dictionaries(texts, scalars)}),
            }
        )
    ),
)


@settings(max_examples=100)
@given(recipes)
def test_any_recipe_survives_as_a_runs_own_as_a_plain_file_and_through_an_override(tmp_path_factory, recipe):
    run = tmp_path_factory.getbasetemp()
    (run / "recipe.yaml").write_bytes(recipe.to_yaml().encode())
    assert Recipe.stored(Location.of(run)) == recipe == recipe.override({})
    assert Recipe(**yaml_file.parse(recipe.to_yaml(), "a copy")[0]) == recipe


def test_keys_keep_their_case_only_where_they_belong_to_the_users_class_or_to_transformers(tmp_path):
    (path := tmp_path / "r.yaml").write_text(
        "Model: {Config: {useBias: 1}}\nObjective: {Kind: 'a:B', OPTIONS: {T: 1, t: {Deep: .inf}}}"
    )
    recipe = Recipe.load(path, ["Objective.Options.maxKL=2", "optim={Kind: 'a:C', Options: {Beta: 3}}"])
    assert recipe.objective.options == {"T": 1, "t": {"Deep": math.inf}, "maxKL": 2}
    assert (recipe.model.config, recipe.optim.options) == ({"useBias": 1}, {"Beta": 3})


@pytest.mark.parametrize(
    ("line", "prompts"),
    [
        ('prompts:\xa0["Oui,\xa0non",\xa0b]', ("Oui,\xa0non", "b")),
        ("prompts:\xa0Oui,\xa0non", ("Oui,\xa0non",)),
        ("prompts: Note:\xa0this", ("Note:\xa0this",)),
    ],
)
def test_a_no_break_space_is_a_space_between_values_and_stays_inside_one(tmp_path, line, prompts):
    (path := tmp_path / "r.yaml").write_text(f"model: {{preset: tiny}}\nevaluation:\n\xa0\xa0{line}\n")
    assert Recipe.load(path).evaluation.prompts == prompts


def test_a_stored_recipe_may_be_larger_than_a_file_and_may_hold_an_unquoted_no_break_space(tmp_path):
    text = f"# {'x' * yaml_file.MAX_BYTES}\nmodel:\n  preset: tiny\nevaluation:\n  prompts:\n  - Note:\xa0this\n"
    (tmp_path / "recipe.yaml").write_text(text)
    (tmp_path / "run.json").write_text("{}")
    assert Recipe.load(tmp_path).evaluation.prompts == ("Note:\xa0this",)


@pytest.mark.parametrize(("value", "message"), [(math.nan, "holds a NaN"), (object(), "can hold only numbers")])
def test_an_option_that_cannot_be_stored_is_refused_at_once(make_recipe, value, message):
    with pytest.raises(InputError, match=f"objective.options: {message}"):
        make_recipe(objective={"kind": "a:B", "options": {"x": value}})
