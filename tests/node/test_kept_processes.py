"""A rank's process serves one generation after another."""

import contextlib
import os
import signal
import socket
import time

import psutil
import pytest

from packtrain.node.messages import FailureKind, Finish
from packtrain.node.rank_process import DeviceSeat
from tests.support.kept_ranks import KeptRanks, assert_no_growth, footprint
from tests.support.tiny_models import ODD_QWEN_MOE

ENTRIES = "tests.support.entries"


@pytest.fixture
def ranks(bare):
    with contextlib.closing(KeptRanks(bare)) as kept:
        yield kept


@pytest.fixture(scope="module")
def recipe(make_recipe):
    def make(**overrides):
        # At the usual rate, rounding alone takes two undisturbed runs apart after some 60 iterations.
        settings = {"optim__lr": 2e-4, "train__iterations": 2000, "checkpoint": {"snapshot_budget": 1, "every": 0}}
        made = make_recipe(**settings, **overrides)
        os.makedirs(made.run.dir)
        return made

    return make


def assert_undisturbed(ranks, recipe):
    """Compare all that the ranks have trained with one rank's run that nothing has interrupted."""
    with contextlib.closing(KeptRanks(ranks.bare)) as alone:
        alone.start(recipe)
        alone.train(max(ranks.records))
    iterations = range(1, max(ranks.records) + 1)
    for key in ("loss", "grad_norm"):
        ours, theirs = ([each.records[n][key] for n in iterations] for each in (ranks, alone))
        assert ours == pytest.approx(theirs, rel=1e-4)


def wait_until_asleep(ranks, pid):
    process = psutil.Process(pid)
    ranks.follow(lambda: process.cpu_percent(0.2) < 1 and process.status() == psutil.STATUS_SLEEPING)


def test_warm_processes_train_through_changes_of_layout_and_zero_stage(ranks, recipe):
    ranks.processes.warm_up(ranks.bare.server.address, [DeviceSeat("cpu")] * 2)
    assert not ranks.processes.is_warm
    ranks.follow(lambda: ranks.processes.is_warm)
    pids = []
    for parallel in ({"data": 2, "zero": 3}, {"pipeline": 2}, {"data": 1}, {"tensor": 2}):
        pids.append(ranks.start(recipe(parallel=parallel)).pids)
        ranks.train(2)
        if len(pids) % 2:
            ranks.train(3)  # and the release comes in the middle of an iteration
        else:
            ranks.finish()
        ranks.release()
        assert len(pids) == 1 or ranks.restored
    assert pids == [pids[0], pids[0], {0: pids[0][0]}, pids[0]]
    assert_undisturbed(ranks, recipe())


@pytest.mark.parametrize(
    ("fault", "entry", "zero"),
    [
        (signal.SIGSTOP, f"{ENTRIES}:overlapping_as_on_cuda", 2),  # the survivor waits in gloo
        pytest.param(signal.SIGSTOP, f"{ENTRIES}:train", 3, marks=pytest.mark.slow),  # and here in shared memory
        pytest.param(signal.SIGKILL, f"{ENTRIES}:overlapping_as_on_cuda", 3, marks=pytest.mark.slow),
        (signal.SIGKILL, f"{ENTRIES}:train", 1),
    ],
)
@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_only_a_killed_or_stopped_rank_is_replaced(ranks, recipe, fault, entry, zero, victim):
    two = recipe(parallel={"data": 2, "zero": zero})
    first = ranks.start(two, entry)
    ranks.train(4)
    os.kill(first.pids[victim], fault)
    if fault == signal.SIGKILL:
        ranks.follow(lambda: len(first.failures) == 2)
        assert {failure.kind for failure in first.failures} == {FailureKind.CRASH, FailureKind.COLLECTIVE}
    else:
        wait_until_asleep(ranks, first.pids[1 - victim])
    ranks.release()
    assert not psutil.pid_exists(first.pids[victim])
    second = ranks.start(two, entry)
    assert ranks.restored and second.pids[1 - victim] == first.pids[1 - victim]
    ranks.train(3)
    ranks.release(keep=False)
    assert not any(map(psutil.pid_exists, second.pids.values()))
    assert_undisturbed(ranks, recipe())


@pytest.mark.parametrize(
    ("fault", "is_kept"),
    [
        ("device", False),
        ("miscomputed", False),
        pytest.param("memory", False, marks=pytest.mark.slow),
        pytest.param("stuck", False, marks=pytest.mark.slow),  # in code that is not Packtrain's, until the deadline
        ("diverged", True),
    ],
)
def test_a_rank_is_kept_only_if_its_failure_says_nothing_against_its_process(ranks, recipe, fault, is_kept):
    two = recipe(parallel__data=2)
    first = ranks.start(two, f"{ENTRIES}:fails_in_3_as_the_attempt_says", fault)
    if fault == "stuck":
        ranks.train(2)
        wait_until_asleep(ranks, first.pids[1])
    else:
        ranks.follow(lambda: first.failures)
    ranks.release()
    second = ranks.start(two)
    assert (second.pids[0] == first.pids[0], second.pids[1] == first.pids[1]) == (True, is_kept)
    ranks.train(3)


def test_a_release_at_any_moment_of_the_start_leaves_the_processes_fit(ranks, recipe):
    """Nothing of a generation comes after its release, and what is sent to it then reaches nobody."""
    two = recipe(parallel={"data": 2, "zero": 3})
    for delay in (0, 0.01, 0.03, 0.06, 0.1, 0.15):
        stretch = ranks.start(two)
        time.sleep(delay)
        ranks.release()
        assert {failure.kind for failure in stretch.failures} <= {FailureKind.COLLECTIVE, FailureKind.NETWORK}
        ranks.processes.send(0, Finish(checkpoint=True))
        assert not list(ranks.processes.receive(0.01))
    ranks.start(two)
    ranks.train(3)
    assert_undisturbed(ranks, recipe())


@pytest.mark.slow
def test_a_process_that_has_had_tensor_parallelism_joins_new_ones_at_zero_3(ranks, recipe):
    first = ranks.start(recipe(parallel={"tensor": 2, "zero": 3}))
    ranks.train(3)
    ranks.release()
    second = ranks.start(recipe(parallel={"data": 3, "zero": 3}))
    ranks.train(3)
    assert first.pids.items() < second.pids.items()
    assert_undisturbed(ranks, recipe())


def test_a_connection_that_the_users_code_keeps_outlives_a_release(ranks, recipe):
    with socket.create_server(("127.0.0.1", 0)) as server:
        ranks.start(recipe(parallel__data=2), f"{ENTRIES}:keeps_a_connection", str(server.getsockname()[1]))
        ranks.train(2)
        ranks.release()
        with server.accept()[0] as connection, pytest.raises(BlockingIOError):
            connection.recv(1, socket.MSG_DONTWAIT)  # it would give no bytes if the other end had been shut down


@pytest.mark.slow
@pytest.mark.parametrize(
    "feature",
    [
        {"model__implementation": "transformers", "parallel": {"data": 2, "zero": 3}},
        {"model__config": ODD_QWEN_MOE, "parallel": {"data": 2, "expert": 2}, "optim__kind": "muon"},
        {"lora": {"rank": 3}, "parallel": {"pipeline": 2}},
        {"train__exact": True, "parallel": {"data": 2, "zero": 2}},
    ],
)
def test_a_feature_leaves_nothing_behind_when_it_is_cut_short(ranks, recipe, odd_llama, feature):
    if "lora" in feature:
        feature = feature | {"model": {"source": odd_llama, "tokenizer": "bytes", "quantize": "nf4"}}
    pids = []
    for delay in (0, 0.01, 0.02, 0.03):
        pids.append(ranks.start(recipe(**feature)).pids)
        ranks.train(2)
        time.sleep(delay)
        ranks.release()
    assert pids == [pids[0]] * 4 and all(map(psutil.pid_exists, pids[0].values()))


@pytest.mark.slow
def test_a_kept_process_does_not_compile_its_kernels_again(ranks, recipe):
    graphs = []
    for zero in (1, 3):
        stretch = ranks.start(
            recipe(train__compile=True, parallel__zero=zero), f"{ENTRIES}:reports_the_graphs_of_its_process"
        )
        ranks.train(4)
        ranks.release()
        graphs.append([each for each in stretch.others if isinstance(each, int)])
    assert graphs[0][0] == 0 < graphs[0][-1] and set(graphs[1]) == {graphs[0][-1]}


def test_a_process_that_died_while_it_was_idle_is_replaced(ranks, recipe):
    first = ranks.start(recipe())
    ranks.train(1)
    ranks.release()
    os.kill(first.pids[0], signal.SIGKILL)
    ranks.follow(lambda: not psutil.pid_exists(first.pids[0]))
    ranks.start(recipe())
    ranks.train(1)


@pytest.mark.slow
def test_fifty_changes_leave_the_memory_the_threads_and_the_descriptors_as_they_were(ranks, recipe):
    wider = {"model__config__hidden_size": 216, "model__config__intermediate_size": 1009}  # so that a leak would show
    settings = [
        {"parallel": {"data": 2, "zero": 1}},
        {"parallel": {"data": 2, "zero": 3}, "memory__recompute": "full"},
        {"parallel": {"tensor": 2}, "memory__offload_activations": True},
        {"parallel": {"pipeline": 2}},
        {"parallel": {"data": 2, "zero": 2}, "memory__offload": True},
        {"parallel": {"context": 2, "zero": 0}},
    ]
    recipes = [recipe(**wider, **each) for each in settings]
    footprints, pids = [], set()
    for change in range(len(recipes) + 50):
        pids |= set(ranks.start(recipes[change % len(recipes)]).pids.values())
        ranks.train(2)
        if change % 5 < 3:
            ranks.finish()
        ranks.release()
        footprints.append([footprint(pid) for pid in sorted(pids)])
    assert len(pids) == 2
    for history in zip(*footprints, strict=True):
        assert_no_growth(history[len(recipes) - 1 :])  # from when each setting has been used once
    assert_undisturbed(ranks, recipe(**wider))
