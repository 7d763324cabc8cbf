"""Any checkpoint by name, and a rollback of an ended run, with a kill before each of its writes."""

import io
import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from packtrain import InputError, Run
from packtrain.checkpoint.references import Reference
from packtrain.checkpoint.retention import CheckpointScore, to_keep
from packtrain.metrics.log import Log
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.running import Checkpoint as Policy
from packtrain.runs.commits.branching import with_parent_pinned
from packtrain.runs.commits.rollback import finish_rollback
from packtrain.runs.folder import RunFolder
from packtrain.storage.location import Location
from packtrain.tools.eval import evaluate
from packtrain.tools.generate import generate
from packtrain.tools.listing import list_runs
from packtrain.tracking.relay import Relay
from tests.support.sequences import started


@pytest.fixture(scope="module")
def trained(bare, make_recipe):
    """A rate that ruins it from iteration 5 on, so that its best validation lies in the middle."""
    options = {"data__validation": 0.1, "train__validate_every": 2, "checkpoint": {"every": 3, "keep_best": 1}}
    result, run = bare.run(make_recipe(phases=[{"start": 5, "set": {"optim.lr": 1}}], **options))
    folder = RunFolder(Location.of(run.dir))
    folder.metrics.write("".join(json.dumps(record) + "\n" for record in result.records).encode())
    Relay(run.recipe, folder.location, Path(run.dir), 8, folder.records).close("finished")
    return result, run


@pytest.fixture
def run(trained, tmp_path):
    return Run(shutil.copytree(trained[1].dir, tmp_path / "run"))


def test_the_newest_the_milestones_and_the_best_are_kept():
    policy, losses = (
        Policy(keep=2, keep_every=10, keep_best=2),
        {3: CheckpointScore(1), 12: CheckpointScore(0.5), 15: CheckpointScore(2), 99: CheckpointScore(0.1)},
    )
    assert to_keep([3, 6, 10, 12, 15, 21, 24, 27], losses, policy) == {3, 10, 12, 21, 24, 27}


def test_a_checkpoint_is_named_by_its_iteration_or_as_the_best(trained, corpus, tmp_path):
    (result, run), best = trained, f"{trained[1].dir}@best"
    assert run.checkpoints() == [2, 3, 4, 6, 8]
    assert Reference.of(best).open().iteration == 4
    exports = [Run(best).export(tmp_path / "a"), run.export(tmp_path / "b", checkpoint=4), run.export(tmp_path / "c")]
    first, second, newest = (load_file(each / "model.safetensors")["model.norm.weight"] for each in exports)
    assert (torch.equal(first, second), torch.equal(newest, result.weights["model.norm.weight"])) == (True, True)
    assert not torch.equal(first, newest)
    assert evaluate(best, str(corpus))["loss"] == pytest.approx(result.records[3]["validation_loss"], rel=0.02)
    assert generate(best, "pack", 4, 0, 0, False) == generate(str(exports[0]), "pack", 4, 0, 0, False)
    with pytest.raises(InputError, match=r"no checkpoint of iteration 5\. .*iterations 2, 3, 4, 6, 8"):
        Run(f"{run.dir}@5").export(tmp_path / "gone")


def test_a_checkpoint_serves_as_a_model_source_even_once_its_run_is_gone(run, make_recipe, tmp_path):
    recipe = make_recipe(model={"source": f"{run.dir}@3"})
    weights, expected = PreparedRun.prepare(recipe, Log(quiet=True)).weights, run.export(tmp_path / "3", "fp32", 3)
    assert (weights / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()
    shutil.rmtree(run.dir)
    with pytest.warns(UserWarning, match="is gone; its copy"):
        assert PreparedRun.prepare(recipe, Log(quiet=True)).weights == weights


def test_the_released_runs_best_is_found_from_its_records(request, tmp_path):
    run = shutil.copytree(request.config.rootpath / "tests/released/1e8d51e/run", tmp_path / "run")
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"iteration": 7, "validation_loss": 1.5}\n')
    assert Reference.of(f"{run}@best").open().iteration == 7


def test_a_branch_names_its_parent_by_iteration_and_is_refused_where_it_cannot_start(run, make_recipe):
    def pinned(parent, folder=None):
        recipe = make_recipe(run__from=parent)
        return with_parent_pinned(recipe, RunFolder(Location.of(folder or recipe.run.dir))).run.parent

    assert (pinned(f"{run.dir}@best"), pinned(run.dir)) == (f"{run.dir}@4", f"{run.dir}@8")
    for parent, folder, message in (
        (f"{run.dir}@7", None, "run.from: .* iterations 2, 3, 4, 6, 8"),
        (f"{run.dir}-typo@3", None, "is not a run folder"),
        (f"{run.dir}@3", run.dir, "run.from and run.dir are both"),
        (f"{run.dir}-other@3", run.dir, "did not start from"),
    ):
        with pytest.raises(InputError, match=message):
            pinned(parent, folder)


def assert_rolled_back(run, records, shards):
    folder = Path(run.dir)
    aside = [json.loads(line) for line in (folder / "rolled-back/1/metrics.jsonl").read_text().splitlines()]
    assert (run.checkpoints(), run.metrics(), aside) == ([2, 3], records[:3], records[3:])
    assert {path: path.read_bytes() for path in folder.rglob("*.safetensors")} == shards
    assert len(list(folder.rglob("manifest.rolled-back-1.json"))) == 3
    assert [(each["event"], each["iteration"]) for each in run.events()] == [("rollback", 3)]
    assert (run.status()["state"], run.status()["iteration"], run.recipe.data.skip) == ("stopped", 3, ((5, 6),))


def test_a_rollback_sets_the_rest_aside_for_good_and_the_trackers_forget_it(run):
    folder, records = Path(run.dir), run.metrics()
    shards, tracked = {path: path.read_bytes() for path in folder.rglob("*.safetensors")}, folder / "tracking.json"
    with pytest.raises(InputError, match="iteration 3 cannot be skipped by going back to 3"):
        run.rollback(3, skip=[[3, 4]])
    before = tracked.read_text()
    run.rollback(3, skip=[[5, 6]])
    assert_rolled_back(run, records, shards)
    assert [each.step for each in EventAccumulator(f"{folder}/tensorboard").Reload().Scalars("loss")] == [1, 2, 3]
    assert tracked.read_text() != before
    store = RunFolder(Location.of(folder)).checkpoints
    store.prune(99, {3, 99})
    assert (store.iterations(), store.unexplained(), store.remove_unfinished()) == ([3], [], [])
    assert {path for path in shards if not path.exists()} == {path for path in shards if "00002" in path.parent.name}


def killed_at_write(folder, number):
    writes = iter(range(number))

    def count(_):
        if next(writes, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    Location.check_writable = count
    Run(folder).rollback(3, skip=[[5, 6]])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_kill_at_any_point_of_a_rollback_loses_nothing(trained, tmp_path):
    for number in range(100):
        run = Run(shutil.copytree(trained[1].dir, tmp_path / str(number)))
        records, shards = run.metrics(), {path: path.read_bytes() for path in Path(run.dir).rglob("*.safetensors")}
        (child := multiprocessing.get_context("fork").Process(target=killed_at_write, args=(run.dir, number))).start()
        child.join()
        finish_rollback(RunFolder(Location.of(run.dir)), Log(quiet=True))
        if not run.events():
            assert (run.checkpoints(), run.metrics()) == ([2, 3, 4, 6, 8], records)
        else:
            assert_rolled_back(run, records, shards)
        if child.exitcode != -signal.SIGKILL:
            break
    assert (child.exitcode, number > 12) == (0, True)


def test_a_rollback_takes_the_listed_losses_back_too(trained, run):
    run.rollback(3)
    records, status = trained[0].records, run.status()
    assert (status["loss"], status["best_loss"]) == (records[2]["loss"], records[1]["validation_loss"])
    assert status["best_checkpoint"] == 2


def test_the_closing_line_and_the_list_name_the_best_checkpoint(run):
    with (
        Log(output := io.StringIO()) as log,
        started(run.recipe.override({"train.iterations": 9}), False, log) as it,
        it,
    ):
        pass
    assert output.getvalue().endswith(f"the best checkpoint in validation is {run.dir}@4\n")
    assert [each["best_checkpoint"] for each in list_runs(run.dir)] == [4]
