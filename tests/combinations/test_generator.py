"""The generator of combinations covers what it claims to, and knows every recipe key."""

import itertools
import typing

import pytest

from packtrain import Recipe
from packtrain.recipe.sections import Section
from tests.support.combinations import covering
from tests.support.combinations.cases import Case, traced_case, training_case
from tests.support.combinations.checks import Checker
from tests.support.combinations.features import FEATURES, NOT_DRAWN, PLAINEST, RULES


def test_every_pair_of_values_is_trained_or_refused_unless_a_rule_says_that_it_is_useless():
    trained, refused = list(covering.covering(0)), list(covering.refusals(0))
    assert not any(map(covering.broken_rules, trained))
    occurring = {frozenset(pair) for draw in trained + refused for pair in itertools.combinations(draw.items(), 2)}
    useless = [rule for rule in RULES if not rule.refusal]
    for first, second in itertools.combinations(FEATURES, 2):
        for pair in (
            dict(zip((first, second), each, strict=True))
            for each in itertools.product(FEATURES[first], FEATURES[second])
        ):
            if frozenset(pair.items()) not in occurring:
                # For example, `sequence` has no effect without the tensor parallelism that some families refuse.
                assert any(pair.keys() & {*rule.features} for rule in useless), pair
                assert not any(covering.broken_rules(draw | pair) == [] for draw in trained), pair


def _keys_of(section, prefix=""):
    for name, field in section.model_fields.items():
        kinds = field.annotation, *typing.get_args(field.annotation)
        inner = [each for each in kinds if isinstance(each, type) and issubclass(each, Section)]
        is_a_section = inner and typing.get_origin(field.annotation) is not tuple
        key = prefix + (field.alias or name)
        yield from _keys_of(inner[0], f"{key}.") if is_a_section and key not in NOT_DRAWN else [key]


def test_every_recipe_key_is_drawn_or_listed_as_having_no_bearing_on_the_step(workspace):
    needed = {name: {"lora": "all"} for name in ("modules_to_save", "lora_rank", "lora_dropout", "rank_stabilized")}
    needed |= {"forest": {"conversations": True}}
    needed["policy_loss"] = {"objective": "policy"}
    draws = [
        PLAINEST | needed.get(name, {}) | {name: value}
        for name, values in FEATURES.items()
        for value in (values if name != "family" else ["listed_experts"])
    ]
    recipes = [
        case.recipe for draw in draws for make in (training_case, traced_case) if (case := make(draw, workspace))
    ]

    def values_of(key):
        section, _, name = key.partition(".")
        return {str(each.get(section, {}).get(name) if name else each.get(section)) for each in recipes}

    keys = set(_keys_of(Recipe))
    drawn = {key for key in keys if len(values_of(key)) > 1}
    assert keys - drawn - NOT_DRAWN.keys() == set(), "give these keys a feature, or a reason in NOT_DRAWN"
    assert NOT_DRAWN.keys() <= keys


def test_a_failing_draw_is_shrunk_and_printed_as_a_recipe(workspace, tmp_path):
    class Planted(Checker):
        def check(self, case):
            assert not (case.recipe.get("lora") and case.recipe.get("parallel", {}).get("sequence")), "planted"

    draw = next(each for each in covering.draws() if each["lora"] and each["sequence"]) | {"change": None}
    with pytest.raises(AssertionError, match="planted") as raised:
        Planted(None, workspace).check_draw(draw)
    (printed := tmp_path / "printed.yaml").write_text(str(raised.value).split("\n\n")[1])
    kept = {key: draw[key] for key in ("lora", "sequence", "tensor")}
    assert Case.read(printed) == training_case(PLAINEST | kept, workspace)
