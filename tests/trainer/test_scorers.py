"""An objective from outside the package gets a frozen model's scores, from files and in a Trainer alike."""

import ast
import copy
import inspect
import json
import pkgutil

import pytest
import torch

import packtrain
from packtrain import InputError
from packtrain.node.messages import Scored
from packtrain.plugins.objectives import load_objective
from packtrain.recipe.learning import ObjectiveSection
from packtrain.trainer import objectives
from tests.support import reference, scored_objectives
from tests.support.bare_trainer import BareTrainer
from tests.support.rollouts import PlainLoop, assert_agrees, distributions, rollouts, without_numbers
from tests.support.tiny_models import MODELS

pytestmark = pytest.mark.filterwarnings("ignore:.*holds no tokenizer")
ROWS = without_numbers(rollouts(seed=0, count=5))
PAIRS = [{"prompt": f"{n}+1?", "chosen": str(n + 1), "rejected": "no" * n} for n in range(1, 6)]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    settings = MODELS["qwen2"] | {"vocab_size": 263, "initializer_range": 0.3}
    return reference.make_model(tmp_path_factory.mktemp("teacher"), settings, seed=1)


@pytest.fixture
def train_both_ways(bare, make_recipe, odd_llama, tmp_path):
    """Train twice on the same rows, from a file whose one sample holds them all, and then in a Trainer."""

    def train(objective, rows, parallel):
        (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        recipe = make_recipe(
            model={"source": odd_llama, "tokenizer": "bytes"},
            objective=objective,
            data={"sources": [file], "seq_len": 1024},
            batch={"global_size": 1, "micro_size": 1},
            train={"iterations": 2, "device": "cpu"},
            parallel=parallel,
        )
        from_the_file = bare.train(recipe)
        assert [(each.done, each.total) for each in from_the_file.others if isinstance(each, Scored)][-1] == (1, 1)
        with BareTrainer(bare, recipe.override({"data.sources": []})) as trainer:
            return recipe, from_the_file.records, [trainer.step(rows) for _ in range(2)]

    return train


class PlainScoredLoop(PlainLoop):
    def terms(self, row):
        every, targets = distributions(self.model, row)
        with torch.no_grad():
            top = distributions(self.initial, row)[0].topk(5)
            scores = distributions(self.initial, row, temperature=1.5)[1]
        if self.recipe.objective.kind.endswith("TopTokens"):
            return {"loss": -(top.values.softmax(1) * every.gather(1, top.indices)).sum(1)}
        return {"loss": -targets * torch.sigmoid(scores - targets.detach())}


@pytest.mark.parametrize(
    ("name", "model", "parallel"),
    [
        ("ExcessWeighted", "teacher", {"pipeline": 2}),
        ("TopTokens", "teacher", {"context": 2}),
        ("ExcessWeighted", "initial", {}),
        ("TopTokens", "initial", {"tensor": 2}),
    ],
)
def test_each_tokens_scores_train_as_in_plain_torch(train_both_ways, odd_llama, teacher, name, model, parallel):
    objective = {"kind": f"tests.support.scored_objectives:{name}", "options": {"model": model}}
    objective |= {"teacher": teacher} if model == "teacher" else {}
    recipe, from_the_file, from_the_trainer = train_both_ways(objective, ROWS, parallel)
    student = reference.load(odd_llama)
    plain = PlainScoredLoop(student, recipe, reference.load(teacher) if model == "teacher" else copy.deepcopy(student))
    for records in zip(from_the_file, from_the_trainer, strict=True):
        expected = plain.step(ROWS, records[0]["lr"])
        for record in records:
            assert_agrees(record, expected)


def test_pairs_can_have_a_second_model_as_their_reference(train_both_ways, bare, odd_llama, teacher):
    objective = {"kind": "tests.support.scored_objectives:HingeOnASecondModel", "teacher": teacher}
    recipe, from_the_file, from_the_trainer = train_both_ways(objective, PAIRS, {})
    for key in ("loss", "grad_norm"):
        assert [each[key] for each in from_the_trainer] == pytest.approx([each[key] for each in from_the_file], 1e-4)
    # Exchanging the two models negates every margin, and so mirrors the first loss around the hinge's 10.
    exchanged = bare.train(recipe.override({"model.source": teacher, "objective.teacher": odd_llama}))
    assert abs(from_the_file[0]["loss"] - 10) > 0.1
    assert exchanged["loss"][0] - 10 == pytest.approx(10 - from_the_file[0]["loss"], rel=1e-4)


def test_neither_these_nor_the_built_in_objectives_use_a_private_name():
    built_in = [f"{objectives.__name__}.{module.name}" for module in pkgutil.iter_modules(objectives.__path__)]
    built_in.remove(interface := packtrain.Objective.__module__)
    assert len(built_in) == 9
    # These have the common preference losses, the name of the reward head, and the type of `outputs.batch`.
    shared = {f"{objectives.__name__}.preferences", "packtrain.model.reward_head", "packtrain_models.batch"}
    for module in (scored_objectives, *map(pkgutil.resolve_name, built_in)):
        for node in ast.walk(ast.parse(inspect.getsource(module))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("packtrain") and node.module not in shared:
                assert (node.module, {name.name for name in node.names} - {*packtrain.__all__}) == (interface, set())
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                assert not node.attr.startswith("_")


@pytest.mark.parametrize(
    "section",
    ["lm", "dpo", "policy", {"kind": "policy", "beta": 0.1, "temperature": 2}, {"kind": "distill", "teacher": "x"}],
)
def test_the_driver_knows_what_each_built_in_class_declares(section):
    code = load_objective(ObjectiveSection.model_validate(section))
    objective = code.create()
    assert (objective.data == "pairs", tuple(objective.fields), objective.scorer) == (
        code.pairs,
        code.fields,
        code.scorer,
    )


class Declaring:
    def __init__(self, scorer, **declarations):
        vars(self).update(declarations, scorer=packtrain.Scorer(**scorer) if isinstance(scorer, dict) else scorer)

    def __call__(self, outputs):
        raise AssertionError("it is refused before any rank starts")


@pytest.mark.parametrize(
    ("options", "more", "message"),
    [
        ({"scorer": {"model": "teacher"}}, {}, "needs objective.teacher"),
        ({"scorer": {}}, {"teacher": "x"}, "does not use objective.teacher"),
        ({"scorer": {"model": "org/model"}}, {}, "name a second model in the recipe's objective.teacher"),
        ({"scorer": {"temperature": 0}}, {}, "make it a positive number"),
        ({"scorer": {"top_k": -1}}, {}, "make it a whole number"),
        ({"scorer": "teacher"}, {}, "scorer must be a packtrain.Scorer"),
        ({"scorer": {"top_k": 3}, "data": "pairs"}, {}, "remove its top_k and temperature"),
        ({"scorer": {"top_k": 3}, "fields": ["reference_logprobs"]}, {}, "cannot come from the records"),
    ],
)
def test_a_scorer_that_cannot_be_meant_is_refused(options, more, message):
    with pytest.raises(InputError, match=message):
        load_objective(ObjectiveSection(kind=f"{__name__}:Declaring", options=options, **more))
