"""What a command's recipe and a run's checkpoint become together. No rank runs here."""

import json
import shutil
from dataclasses import replace

import pytest

from packtrain import InputError, Recipe
from packtrain.data.order.samples import Samples
from packtrain.layout.ranks import Layout
from packtrain.metrics.log import Log
from packtrain.node.launch import Generation
from packtrain.preparation.launch_plans import LaunchPlanner
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.schedule import learning_rate
from packtrain.runs.folder import RunFolder
from packtrain.runs.steering.steer import steer_a_new_run
from packtrain.storage.location import Location
from tests.support.bare import checkpoint_of, steered


def prepare(recipe):
    return PreparedRun.prepare(recipe, Log(quiet=True))


def course(prepared, first=1, last=None):
    """Each iteration's samples and learning rate."""
    plan, iterations = prepared.data.plan, range(first, (last or prepared.data.iterations) + 1)
    samples = Samples(plan, prepared.data.root)
    rates = (learning_rate(prepared.recipe.at(n).optim, n, plan.phase(n).iterations) for n in iterations)
    return list(
        zip((samples.train(plan.phase(n).samples(n)).input_ids.tolist() for n in iterations), rates, strict=True)
    )


class Restarted:
    """A run that is started again and again. It remembers what it trained, to check its recipe against."""

    def __init__(self, recipe, until):
        self.folder, self.trained, self.checkpoints = RunFolder(Location.of(recipe.run.dir)), [], {}
        self._train(steer_a_new_run(prepare(recipe), self.folder), until)

    def _train(self, start, until):
        self.prepared = start.prepared
        start.store(self.folder)
        self.trained += course(self.prepared, len(self.trained) + 1, until)
        self.checkpoints[until] = checkpoint_of(self.prepared, until)

    def go_on(self, recipe, until, accepted=False):
        result = steered(prepare(recipe), self.checkpoints[len(self.trained)], accepted)
        self._train(result, until)
        return result

    def phases(self):
        """Of its recipe.yaml, which must replay all that it trained."""
        stored = Recipe.load(self.folder.recipe.path)
        assert course(prepare(stored), last=len(self.trained)) == self.trained
        return {phase.start: phase.set for phase in stored.phases}


@pytest.fixture
def two(make_recipe, corpus, tmp_path):
    (other := tmp_path / "other.txt").write_text("".join(f"line {n} of the other source\n" for n in range(200)))
    return make_recipe(
        data__sources=[{"path": corpus, "weight": 3}, {"path": other, "weight": 1}], train__iterations=20
    )


@pytest.mark.parametrize(
    "change",
    [{"batch.global_size": 8}, {"optim.lr": 0.1}, {"optim.betas": [0.9, 0.99]}, {"data.seq_len": 50}],
    ids=lambda change: next(iter(change)),
)
def test_a_change_needs_the_flag_once_and_becomes_a_phase(two, change):
    run, changed = Restarted(two, 4), two.override(change)
    with pytest.raises(
        InputError, match=rf"\({next(iter(change))}: .*--accept-changes to make it a phase from iteration 5"
    ):
        run.go_on(changed, 8)
    assert len(run.go_on(changed, 4, accepted=True).changes) == 1  # and it is killed before it has saved anything
    assert run.go_on(changed, 8).changes == run.go_on(changed, 10).changes == ()
    assert run.phases() == {5: change}
    assert run.trained == course(prepare(two.override({"phases": [{"start": 5, "set": change}]})), last=10)


def test_new_weights_train_no_sample_again(two):
    run = Restarted(two, 8)
    run.go_on(two.override({"data.sources.0.weight": 1, "data.sources.1.weight": 3}), 20, accepted=True)
    rows = [tuple(row) for batch, _ in run.trained for row in batch]
    assert len(set(rows)) == len(rows) == 140
    assert run.phases() == {9: {"data.sources.0.weight": 1, "data.sources.1.weight": 3}}


def test_sources_can_be_added_reordered_and_dropped_by_hand(two, tmp_path):
    (third := tmp_path / "third.txt").write_text("".join(f"third {n}\n" for n in range(300)))
    first, second = (dict(source) for source in two.data.sources)
    run = Restarted(two, 3)
    assert run.go_on(two.override({"data.sources": [second, first]}), 4).changes == ()
    run.go_on(added := two.override({"data.sources": [third, first, second]}), 7, accepted=True)
    run.go_on(added, 8)
    run.go_on(dropped := two.override({"data.sources": [third, second["path"]]}), 12, accepted=True)
    run.go_on(dropped, 13)
    phases = run.phases()
    assert (list(phases), phases[5], phases[9]["data.sources.0.weight"]) == (
        [5, 9],
        {"data.sources.2.path": str(third)},
        0,
    )


@pytest.mark.parametrize(
    ("schedule", "phases"), [("cosine", {7: {"train.iterations": 30}}), ("constant", {}), ("wsd", {})]
)
def test_a_new_length_is_a_phase_if_it_bends_the_schedule(two, schedule, phases):
    recipe = two.override({"optim.schedule": schedule})
    run = Restarted(recipe, 6)
    run.go_on(recipe.override({"train.iterations": 30}), 9)
    run.go_on(recipe.override({"train.iterations": 30}), 30)
    assert (run.phases(), run.prepared.data.iterations) == (phases, 30)


def test_a_finished_run_is_lengthened_twice_through_its_own_recipe(two):
    run = Restarted(two, 20)
    for length in (25, 32):
        run.go_on(run.folder.stored_recipe().override({"train.iterations": length}), length)
    assert run.phases() == {21: {"train.iterations": 25}, 26: {"train.iterations": 32}}


def test_a_length_in_tokens_keeps_its_past_schedule_when_the_batch_changes(two):
    recipe = two.override({"train.tokens": 20 * 7 * 37})
    run = Restarted(recipe, 10)
    for until in (12, 15):
        run.go_on(recipe.override({"batch.global_size": 14}), until, accepted=until == 12)
    assert (run.phases(), run.prepared.data.iterations) == ({11: {"batch.global_size": 14, "train.tokens": 5180}}, 15)


def test_a_planned_phase_needs_no_flag_unless_it_lies_in_the_past(two):
    planned = two.override({"phases": [{"start": 9, "set": {"batch.global_size": 3}}]})
    run = Restarted(two, 4)
    assert run.go_on(planned, 5).prepared.recipe == planned
    run.go_on(by_hand := planned.override({"batch.global_size": 5}), 10, accepted=True)
    run.go_on(by_hand, 11)
    run.go_on(again := planned.override({"batch.global_size": 4}), 13, accepted=True)
    run.go_on(again, 14)
    assert run.phases() == {n: {"batch.global_size": size} for n, size in {6: 5, 9: 3, 12: 4}.items()}
    with pytest.raises(InputError, match=r"phases.0 sets optim.lr from iteration 9, but the run is at iteration 14"):
        run.go_on(planned.override({"phases.0.set.optim.lr": 1}), 15, accepted=True)


def test_after_going_back_the_same_command_keeps_its_phase_where_it_was(two):
    run, changed = Restarted(two, 3), two.override({"optim.lr": 0.1})
    run.go_on(two, 6)
    run.go_on(changed, 9, accepted=True)
    before, run.trained = run.trained, run.trained[:3]
    run.go_on(changed, 9)
    assert (run.phases(), run.trained) == ({7: {"optim.lr": 0.1}}, before)


def test_a_skip_stays_with_the_run_and_cannot_be_added_to_the_past(two):
    run = Restarted(two.override({"data.skip": [[2, 3], [9, 9]]}), 4)
    assert run.go_on(two, 5).prepared.recipe.data.skip == ((2, 3), (9, 9))
    with pytest.raises(InputError, match=r"data.skip has \[5, 6\].*packtrain rollback"):
        run.go_on(two.override({"data.skip": [[5, 6]]}), 7)


@pytest.mark.parametrize(("key", "value"), [("seed", 1), ("data.validation", 0.1), ("model.config.rope_theta", 5.0)])
def test_a_change_that_is_no_phase_says_that_the_run_will_not_replay(two, key, value):
    run = Restarted(two, 4)
    with pytest.raises(InputError, match=rf"\({key}: .*--accept-changes.*no longer replay"):
        run.go_on(two.override({key: value}), 8)
    assert not run.go_on(two.override({key: value}), 8, accepted=True).is_a_phase
    assert run.go_on(two.override({key: value}), 9).changes == ()
    assert run.folder.recipe.read().startswith(b"# This does not replay the run: up to iteration 4")


def test_the_other_sources_go_on_from_where_they_stood_when_one_is_gone(two):
    run = Restarted(two, 8)
    with open(two.data.sources[1].path, "w") as file:
        file.write("all new\n")
    result = run.go_on(two.override({"data.sources": two.data.sources[0].path, "batch.global_size": 5}), 20, True)
    rows = [tuple(row) for batch, _ in run.trained for row in batch]
    assert (result.is_a_phase, len(set(rows))) == (False, 8 * 7 + 12 * 5)
    assert run.checkpoints[20].state.progress.consumed_samples == len(rows)


def test_other_initial_weights_are_a_change_and_another_shape_is_never_accepted(two, odd_llama):
    run = Restarted(two, 4)
    with pytest.raises(InputError, match=r"model\.source: the initial weights differ"):
        run.go_on(two.override({"model.source": odd_llama}), 8)
    with pytest.raises(InputError, match="do not fit this model"):
        run.go_on(two.override({"model.config.intermediate_size": 103}), 8, accepted=True)


def test_the_layout_and_a_files_name_are_no_change(two, corpus, tmp_path):
    (tmp_path / "moved.json").write_text("".join(reversed(corpus.read_text().splitlines(keepends=True))))
    free = {"parallel": {"tensor": 3, "data": 2, "zero": 3}, "batch.micro_size": 1}
    moved = two.override(free | {"data.sources.0.path": tmp_path / "moved.json"})
    result = Restarted(two, 4).go_on(moved, 8)
    assert (result.changes, result.prepared.recipe) == ((), moved)


@pytest.mark.parametrize("extra", [0, 3])
def test_a_released_run_goes_on_from_where_it_stands(tmp_path, request, extra):
    """With `extra` samples consumed, its batch size had been changed."""
    shutil.copytree(request.config.rootpath / "tests/released/1e8d51e", tmp_path, dirs_exist_ok=True)
    folder = RunFolder(Location.of(tmp_path / "run"))
    recipe = Recipe.load(folder.recipe.path, {"data.sources": tmp_path / "corpus.jsonl", "data.cache": None})
    checkpoint, size = folder.checkpoints.open(7), recipe.batch.global_size
    consumed = 7 * size + extra
    progress = replace(checkpoint.state.progress, consumed_samples=consumed)
    checkpoint, plain = replace(checkpoint, state=replace(checkpoint.state, progress=progress)), prepare(recipe)
    expected = Samples(plain.data.plan, plain.data.root).train(range(consumed, consumed + size + 1)).input_ids.tolist()
    same = steered(plain, checkpoint).prepared
    assert (course(same, 8, 8)[0][0], same.data.anchor is None) == (expected[:-1], not extra)
    larger = steered(prepare(recipe.override({"batch.global_size": size + 1})), checkpoint, accepted=True).prepared
    assert (course(larger, 8, 8)[0][0], [phase.start for phase in larger.recipe.phases]) == (expected, [8])
    assert json.loads(json.dumps(checkpoint_of(larger, 9).about))["history"]["standing"][1] == consumed + 2 * size + 2


EXTENSION = {"data.seq_len": 50, "model.config.rope_theta": 300.0, "parallel.context": 2}


def test_another_layout_needs_no_flag_and_no_phase(two):
    run = Restarted(two, 4)
    run.go_on(two.override({"parallel": {"context": 3, "data": 2}, "memory.offload_activations": True}), 8)
    assert (run.phases(), run.prepared.recipe.parallel.context) == ({}, 3)


def test_an_extension_may_begin_with_the_next_iteration_and_keeps_its_rope_once_it_is_trained(two):
    run = Restarted(typed := two.override({"parallel.context": 1}), 4)
    run.go_on(typed.override({"phases": [{"start": 5, "set": EXTENSION}]}), 8)
    assert (run.phases(), run.prepared.recipe.restarts) == ({5: EXTENSION}, [5])
    assert [run.prepared.about("fp32", n)["config"]["rope_theta"] for n in (4, 5)] == [10000, 300]
    with pytest.raises(InputError, match=r"phases.0 sets model.config.rope_theta from iteration 5"):
        run.go_on(typed.override({"phases": [{"start": 5, "set": EXTENSION | {"model.config.rope_theta": 9.0}}]}), 9)
    run.go_on(typed, 12, accepted=True)
    assert run.prepared.recipe.at(9).data.seq_len == 37 and run.phases()[5]["model.config.rope_theta"] == 300
    assert run.prepared.config_at(12).to_hf()["rope_theta"] == 300


def test_a_typed_layout_outweighs_a_phase_that_has_begun_unless_it_was_typed_all_along(two):
    planned = two.override({"phases": [{"start": 3, "set": EXTENSION}], "parallel.context": 1})
    run = Restarted(planned, 4)
    run.go_on(planned, 6)
    assert run.prepared.recipe.at(5).parallel.context == 2
    run.go_on(planned.override({"parallel.context": 5}), 8)
    assert (run.prepared.recipe.at(7).parallel.context, run.phases()[7]) == (5, {"parallel.context": 5})


def test_ranks_that_start_again_at_the_end_of_their_layout_train_no_further(two):
    prepared = prepare(two.override({"phases": [{"start": 5, "set": EXTENSION}]}))
    state = checkpoint_of(prepared, 4).state
    plan = LaunchPlanner(prepared, "cpu", "fp32", iteration=1).plan(Layout(), 1 << 40)
    first = Generation(restore=state).first_iteration
    assert (first, plan.run.last_iteration, plan.run.recipe.at(5).parallel.context) == (5, 4, 1)
    assert plan.micro_size(5) == 2
