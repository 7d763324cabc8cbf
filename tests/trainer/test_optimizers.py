"""Muon, groups, z-loss and optimisers of one's own, against plain torch in one process."""

import functools
import math
from collections import Counter
from dataclasses import replace

import pytest

from packtrain import InputError, RunError
from packtrain.checkpoint.state import state_bytes
from packtrain.metrics.log import Log
from packtrain.model.trained import trained_config
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.paths import shipped_folder
from packtrain_models.parameters import ADAMW_SLOTS
from tests.support import reference
from tests.support.bare import checkpoint_of, steered
from tests.support.exact_runs import EXACT, bits
from tests.support.layout_changes import through
from tests.support.parameter_groups import GROUPS
from tests.support.parity import assert_same_logits
from tests.support.plain_training import assert_trains_like, plain_records
from tests.support.tiny_models import MODELS

MUON = {"optim__kind": "muon", "optim__groups": GROUPS, "objective": {"z_loss": 0.01}}
ENTRIES = "tests.support.entries:"
OWN = "tests.support.own_optimizers:"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return functools.cache(lambda name: reference.make_model(tmp_path_factory.mktemp(name), MODELS[name]))


@pytest.fixture(scope="module")
def recipe(make_recipe, folder):
    def make(name, **more):
        usual = {"model": {"source": folder(name), "tokenizer": "bytes"}, "optim__schedule": "constant"}
        return make_recipe(**usual | {"train__iterations": 3, "checkpoint__every": 2} | more)

    return make


def test_muon_with_groups_and_z_loss_matches_torch_through_phases_and_changes_of_layout(bare, recipe, folder, tmp_path):
    phases = [{"start": 4, "set": {"optim.groups": GROUPS[1:], "objective.z_loss": 0.03}}]
    layouts = [
        {"parallel": {"tensor": 2, "data": 2, "zero": 3}},
        {"parallel": {"pipeline": 2, "data": 2, "zero": 0}},
        {"parallel": {"data": 3, "zero": 2}, "memory.offload": True},
    ]
    result, run = through(bare, recipe("one-kv-head", **MUON, phases=phases, data__validation=0.05), layouts)
    assert_trains_like(expected := reference.load(folder("one-kv-head")), result)
    assert_same_logits(reference.load(run.export(tmp_path / "out")), expected)
    last = result.records[-1]
    assert last["loss"] == pytest.approx(last["cross_entropy"] + last["z_loss"])
    assert last["validation_perplexity"] == pytest.approx(math.exp(last["validation_cross_entropy"]))


@pytest.mark.parametrize(
    ("name", "settings", "layouts"),
    [
        ("llama", {}, [{"data": 3, "zero": 2}]),
        pytest.param("llama", {"optim__kind": "adamw"}, [{"data": 3}, {"data": 2, "zero": 0}], marks=pytest.mark.slow),
        pytest.param(
            "mixtral",
            {"parallel": {"data": 2, "expert": 2}, "train__precision": "fp32"},
            [{"data": 4, "zero": 0}],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_an_exact_run_keeps_its_bits_at_another_replica_count(bare, recipe, name, settings, layouts):
    exact = recipe(name, **MUON | EXACT | {"train__iterations": 4} | settings)
    first = bare.train(exact)
    for layout in layouts:
        other = exact.override({f"parallel.{key}": size for key, size in layout.items()})
        assert bits(bare.train(other, first.checkpoints[2])) == bits(first, 2)


@pytest.mark.parametrize("zero", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_each_matrix_is_orthogonalised_once_and_the_ranks_share_that_work(bare, recipe, zero):
    settings = {"optim__kind": "muon", "train__iterations": 1, "parallel": {"data": 2, "zero": zero}}
    result = bare.train(recipe("llama", **settings), entry=ENTRIES + "reports_what_it_orthogonalises")
    seen = [each for each in result.others if type(each) is tuple]
    table = result.prepared.config.parameters
    matrices = [spec for name, spec in table.items() if name.endswith("_proj.weight")]
    assert Counter(shape for _, shape in seen) == Counter((1, *spec.shape) for spec in matrices)
    work = [sum(math.prod(shape) for rank, shape in seen if rank == own) for own in (0, 1)]
    assert work[0] == work[1]
    in_matrices = sum(spec.size for spec in matrices)
    assert state_bytes(table) == 8 * in_matrices + 12 * (result.prepared.config.parameter_count - in_matrices)


@pytest.mark.slow
def test_a_class_on_whole_tensors_gets_each_expert_and_resumes_at_another_expert_size(bare, recipe, folder):
    own = recipe("mixtral", optim__kind=OWN + "RowScaled", optim__options={"decay": 0.8})
    layouts = [{"data": 2, "expert": 2, "tensor": 2}, {"data": 3, "expert": 3, "zero": 3}, {"data": 2, "zero": 0}]
    result, _ = through(bare, own, [{"parallel": each} for each in layouts])
    assert_trains_like(reference.load(folder("mixtral")), result)


def test_the_shipped_example_trains_element_by_element(bare, recipe, folder, monkeypatch):
    monkeypatch.syspath_prepend(shipped_folder())
    settings = {"optim__kind": "lion:Lion", "optim__path": shipped_folder(), "optim__lr": 1e-3, "parallel__data": 2}
    result = bare.train(recipe("llama", **settings))
    expected = plain_records(reference.load(folder("llama")), result.prepared, result["lr"])
    assert result["loss"] == pytest.approx([each["loss"] for each in expected], rel=1e-4)
    assert len((shipped_folder() / "lion.py").read_text().splitlines()) < 50


def test_an_error_in_the_users_update_shows_their_line(bare, recipe):
    with pytest.raises(RunError, match=r"(?s)the optimiser failed:.*own_optimizers.py.*KeyError: 'absent'"):
        bare.train(recipe("llama", optim__kind=OWN + "Failing"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optim__groups": {"match": "*embed_token.*"}}, "groups.0.match: .* nearest names are model.embed_tokens"),
        ({"optim__groups": [{"match": "*.mlp"}, {"match": "*up_proj"}]}, "groups.1.match: .* an earlier group"),
        ({"optim__groups": {"match": "lm_head"}, "lora": True}, "only frozen tensors"),
        ({"phases": [{"start": 2, "set": {"optim.groups": [{"match": "x"}]}}]}, "from iteration 2, optim.groups.0"),
        ({"phases": [{"start": 2, "set": {"optim.kind": "muon"}}]}, "a phase cannot set this key"),
        ({"optim__kind": "adam"}, "must be adamw, muon, or package.module:Class"),
        ({"optim__kind": "torch.optim:SGD"}, "has no method slots"),
        ({"optim__kind": OWN + "BadSlots"}, "return a tuple of words"),
        ({"optim__kind": OWN + "RowScaled", "optim__options": {"beta": 1}}, "unexpected keyword argument 'beta'"),
        ({"optim__options": {"beta": 1}}, "only a class of your own takes"),
        ({"objective": {"kind": "dpo", "z_loss": 0.1}}, "z_loss, which the dpo objective does not use"),
    ],
)
def test_what_cannot_be_meant_is_refused(recipe, settings, message):
    with pytest.raises(InputError, match=message):
        trained_config(recipe("llama", **settings))


def test_a_run_goes_on_with_other_groups_as_a_phase_but_not_with_another_optimiser(recipe):
    def prepare(**settings):
        return PreparedRun.prepare(recipe("llama", **settings), Log(quiet=True))

    checkpoint = checkpoint_of(prepare(), 2)
    with pytest.raises(InputError, match=r"optim.kind: None before, muon now.* do not fit"):
        steered(prepare(optim__kind="muon"), checkpoint, accepted=True)
    asked = prepare(optim__groups=GROUPS, objective__z_loss=0.1)
    with pytest.raises(InputError, match=r"optim.groups: \[\] before.*objective.z_loss: 0.0 before"):
        steered(asked, checkpoint)
    after = steered(asked, checkpoint, accepted=True).prepared.recipe
    assert [(len(after.at(n).optim.groups), after.at(n).objective.z_loss) for n in (2, 3)] == [(0, 0), (3, 0.1)]


def test_a_stored_run_whose_experts_had_adamw_beside_muon_goes_on_so(recipe):
    prepared = PreparedRun.prepare(recipe("dbrx", optim__kind="muon"), Log(quiet=True))
    table = prepared.config.parameters
    as_released = {
        name: replace(spec, slots=ADAMW_SLOTS, by_matrix=False) for name, spec in table.items() if spec.stacked_experts
    }
    earlier = replace(prepared, config=prepared.config.with_changes(as_released))
    assert len(as_released) == 6 and all(table[name].by_matrix for name in as_released)
    assert steered(prepared, checkpoint_of(earlier, 2)).prepared.config.parameters == earlier.config.parameters
