"""A student learns from stored top-k scores as it would from a live teacher's whole logits in plain torch."""

import functools
from pathlib import Path

import pytest
import torch

from packtrain import InputError, Recipe, RunError
from packtrain.data.order.samples import Samples
from packtrain.data.scores import bytes_for_a_token
from packtrain.layout.ranks import Layout
from packtrain.layout.teacher import teacher_layout
from packtrain.metrics.log import Log
from packtrain.model.trained import scoring_config
from packtrain.node.messages import Scored
from packtrain.preparation import scorer
from packtrain.preparation.launch_plans import LaunchPlanner
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.model import Model
from packtrain.tools.plan.command import plan
from tests.support import reference
from tests.support.exact_runs import EXACT, bits
from tests.support.layout_changes import through
from tests.support.peft_models import peft_model
from tests.support.plain_training import assert_trains_like
from tests.support.tiny_models import MODELS
from tests.support.toy_objective import Statistical

pytestmark = pytest.mark.filterwarnings("ignore:.*holds no tokenizer")
TILES = "tests.support.entries:in_small_pieces"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @functools.cache
    def make(name, seed=0, **more):
        return reference.make_model(tmp_path_factory.mktemp(name), MODELS[name] | more, seed)

    return make


@pytest.fixture(scope="module")
def teacher(folder):
    """Its distributions are far from flat."""
    return lambda name, **more: folder(name, 1, initializer_range=0.3, **more)


@pytest.fixture(scope="module")
def recipe(make_recipe, folder):
    def make(name, taught_by, objective=(), **more):
        usual = {"model": {"source": folder(name), "tokenizer": "bytes"}, "optim__schedule": "constant"}
        usual |= {"objective": {"kind": "distill", "teacher": taught_by, **dict(objective)}}
        return make_recipe(**usual | {"train__iterations": 2, "checkpoint__every": 2} | more)

    return make


def scored(result):
    return [(each.done, each.total) for each in result.others if isinstance(each, Scored)]


def test_with_every_token_kept_it_matches_torch_through_changes_of_layout(bare, recipe, folder, teacher):
    layouts = [{"tensor": 2, "data": 2, "zero": 3}, {"pipeline": 2}, {"context": 3}]
    started = recipe("llama", teacher("qwen3"), {"top_k": 1000, "temperature": 2, "lm_weight": 0.3})
    result, _ = through(bare, started, [{"parallel": each} for each in layouts])
    assert_trains_like(reference.load(folder("llama")), result, reference.load(teacher("qwen3")))
    assert min(result["kl"]) > 0.1


@pytest.mark.slow
def test_a_teacher_that_fits_no_rank_is_shared_by_them_and_may_have_spare_rows(
    bare, recipe, folder, teacher, monkeypatch, tmp_path
):
    monkeypatch.setattr(scorer, "teacher_layout", lambda *given: teacher_layout(*given[:-2], available=0))
    taught_by = teacher("seven-layers", vocab_size=271)
    expected = peft_model(folder("llama"))
    expected.save_pretrained(tmp_path)
    started = recipe("llama", taught_by, {"top_k": 7}, parallel={"data": 3}, lora={"source": tmp_path})
    result = bare.train(started)
    scoring = LaunchPlanner(result.prepared, "cpu", "fp32").plan(Layout(data=3), 0).scoring
    assert scoring.second_model.plan.layout == Layout(pipeline=3)
    assert_trains_like(expected, result, reference.load(taught_by))


def test_students_share_the_store_and_only_a_damaged_sample_is_scored_again(bare, recipe, teacher, tmp_path):
    first = bare.train(recipe("llama", teacher("qwen2"), {"top_k": 5}, data__store=tmp_path))
    assert scored(first) == [(0, 14), (14, 14)]
    files = list(Path(tmp_path).glob("teacher-v1/*/*/*/*.npz"))
    tokens = sum(first["trained_tokens"]) * bytes_for_a_token(5, 263)
    assert tokens < sum(file.stat().st_size for file in files) < tokens + 600 * len(files)
    assert tokens <= first.prepared.scorer.store_bytes(first.prepared.data) < 1.1 * tokens
    files[0].write_bytes(files[0].read_bytes().replace(b"log_probs", b"log_probz"))
    second = recipe("qwen3", teacher("qwen2"), {"top_k": 5, "lm_weight": 1}, data__store=tmp_path)
    with pytest.raises(RunError, match="was damaged"):
        bare.train(second)
    assert scored(bare.train(second)) == [(13, 14), (14, 14)]


@pytest.mark.slow
def test_an_exact_run_keeps_its_bits_where_other_replicas_score_again(bare, recipe, teacher):
    settings = EXACT | {"train__iterations": 4, "data__validation": 0.05}
    one = bare.train(recipe("llama", teacher("mixtral"), {"top_k": 9}, **settings))
    three = bare.train(
        recipe("llama", teacher("mixtral"), {"top_k": 9}, parallel__data=3, **settings), one.checkpoints[2]
    )
    assert scored(three)[0][0] == 0
    assert bits(three) == bits(one, 2)


def test_a_run_can_teach_and_another_tokenizer_is_refused(bare, make_recipe, recipe):
    _, run = bare.run(make_recipe(train__iterations=1))
    assert PreparedRun.prepare(recipe("llama", run.dir), Log(quiet=True)).scorer.scorer.top_k == 64
    with pytest.raises(InputError, match=r"has another tokenizer than the student \(its token 257 is 'missing'"):
        PreparedRun.prepare(recipe("llama", run.dir, model__add_tokens=["<new>"]), Log(quiet=True))


@pytest.mark.parametrize(
    ("objective", "message"),
    [
        ({"kind": "distill"}, "needs a teacher"),
        ({"teacher": "x"}, "teacher, which the lm objective does not use; add kind: distill"),
        ({"kind": "distill", "teacher": "/no/such/folder"}, "objective.teacher: /no/such/folder is not a folder"),
    ],
)
def test_what_cannot_be_meant_is_refused(make_recipe, objective, message):
    with pytest.raises(InputError, match=message):
        PreparedRun.prepare(make_recipe(objective=objective), Log(quiet=True))


def test_a_70b_teacher_becomes_a_pipeline_over_the_cards_of_a_small_student():
    student = Recipe.load("llama3.1-8b-128k", {"data.seq_len": 4096, "parallel": {"data": 8}, "batch.global_size": 8})
    config = scoring_config(Model(preset="llama2-70b"), 4096)
    chosen = teacher_layout(student, config, Layout(data=8), 1, "cuda", 2, 9, 79 << 30)
    assert chosen.layout == Layout(pipeline=2, data=4)
    assert config.parameter_count < chosen.needed_bytes < 79 << 30


@pytest.mark.parametrize("length", [{"train__iterations": 3}, {"train__epochs": 2}])
def test_plan_gives_the_stores_size(recipe, teacher, length):
    started = recipe("llama", teacher("qwen2"), {"top_k": 5}).override(
        {k.replace("__", "."): v for k, v in length.items()}
    )
    prepared = PreparedRun.prepare(started, Log(quiet=True))
    planned = plan(started, "H100", 1, 1, None)["teacher"]
    assert (planned["store_bytes"], planned["fits"]) == (prepared.scorer.store_bytes(prepared.data), True)


@pytest.mark.slow
def test_an_own_objective_gets_each_tokens_statistics_with_their_gradients(bare, make_recipe, folder):
    settings = {"parallel": {"tensor": 2, "context": 2}, "memory__recompute": "full", "train__iterations": 2}
    settings |= {"model": {"source": folder("smollm2"), "tokenizer": "bytes"}}
    result = bare.train(make_recipe(objective="tests.support.toy_objective:Statistical", **settings), entry=TILES)
    model, own, data = reference.load(folder("smollm2")), Statistical(), result.prepared.data
    adam = reference.adamw(list(model.parameters()), result.prepared.recipe.optim)
    for record in result.records:
        rows = Samples(data.plan, data.root).train(data.plan.phase(1).samples(record["iteration"]))
        found = list(reference.documents(rows.input_ids, rows.labels, rows.position_ids))
        logits = torch.cat([model(ids[None]).logits[0, labels != -100] for ids, labels in found]) / 1.3
        targets, log_probs = torch.cat([labels[labels != -100] for _, labels in found]), logits.log_softmax(1)
        entropy = torch.distributions.Categorical(logits=logits).entropy()
        chosen = log_probs.gather(1, own.ids(targets))
        loss = own.loss(log_probs.gather(1, targets[:, None])[:, 0], logits.logsumexp(1), entropy, chosen).mean()
        loss.backward()
        expected = loss.item(), entropy.mean().item(), reference.step(adam, result.prepared.recipe.optim, record["lr"])
        assert (record["loss"], record["entropy"], record["grad_norm"]) == pytest.approx(expected, rel=1e-4)
