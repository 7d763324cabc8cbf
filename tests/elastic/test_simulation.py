"""The controller under seeded faults. `python -m benchmarks.simulation` is the long run."""

import __future__

import inspect
import textwrap

import pytest

from packtrain.elastic import controller, gathering, judging, reshaping, shapes, supervising
from packtrain.elastic.dispatch import Dispatcher
from packtrain.runs.rescue import files
from tests.support.simulator.trial import FAULTS, simulate


@pytest.fixture
def plant(monkeypatch):
    """A function that replaces a piece of a function's source, for this test only."""

    def replace(function, right, wrong):
        source = textwrap.dedent(inspect.getsource(function))
        assert source.count(right) == 1
        planted = {}
        exec(compile(source.replace(right, wrong), "planted", "exec", __future__.annotations.compiler_flag), planted)
        monkeypatch.setattr(function, "__code__", planted[function.__name__].__code__)

    return replace


def test_no_sample_or_state_is_lost_and_the_run_never_stands_still():
    counts = simulate(1500)
    outcomes = "set aside", "rescued", "records rescued", "leaner settings", "other replicas", "timed checkpoints"
    assert [kind for kind in (*FAULTS, *outcomes, "sizes checked") if not counts[kind]] == []
    assert (counts["most ranks"], counts["ended: complete"] > 10) == (512, True)


def test_replicas_that_share_experts_come_and_go_together():
    assert simulate(300, shares_experts=True)["ended: complete"] > 2


def test_no_step_of_a_loop_is_lost_or_applied_twice():
    counts = simulate(500, has_a_loop=True)
    assert min(counts[key] for key in ("steps trained again", "answers", "rescued", "ended: complete")) > 0


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("function", "right", "wrong", "complaint"),
    [
        (controller._take_the_listing, "(trusted, state.iteration)", "(trusted, 10**9)", "records"),
        (
            controller._take_the_listing,
            ">= state.newest_checkpoint",
            "> state.newest_checkpoint + 1",
            "(given|gave) up",
        ),
        (
            gathering._start_ranks,
            "spared=snapshot.generation if snapshot else None",
            "spared=None",
            "gave up the state",
        ),
        (gathering._start_ranks, "not state.wants_new_processes", "False", "healthy ranks lost"),
        (gathering._start_ranks, "not state.wants_new_processes", "True", "kept process ended|never was"),
        (supervising._has_newer_state, "0 < each.replicated <= state.iteration", "True", "gave up the state"),
        slow(supervising._unreported_failure, "if not state.groups_are_fresh", "if True", "stands still"),
        slow(supervising._ask_for_a_checkpoint_if_due, "if can_write and", "if False and", "at risk"),
        slow(
            judging.count_fault, "may_be_the_processes and state.has_kept", "False and state.has_kept", "kept|never was"
        ),
        (judging.count_fault, "and take_leaner_settings(step)", "and False", "leaner settings"),
        (reshaping.warm_up_the_next, "nodes, spared=state.placement", "nodes", "under running ranks"),
        slow(reshaping._gain, "len(best.nodes) > len(state.placement)", "0", "whole replica idle"),
        slow(
            shapes.arrange,
            "name in nodes for _ in range(together)",
            "_ in range(together) for name in nodes",
            "several",
        ),
        slow(files.newest_whole, "len(each) == each[0].world_size", "each", "lacks a part"),
        slow(files.newest_whole, "reversed(snapshots.values())", "snapshots.values()", "rescue gave up"),
        slow(files.RescuerWatch.look, "now - seen_at < PATIENCE_SECONDS", "True", "stands still in a rescue"),
    ],
)
def test_it_catches_a_planted_bug(plant, function, right, wrong, complaint):
    plant(function, right, wrong)
    with pytest.raises(AssertionError, match=complaint):
        simulate(40_000)  # it ends at the first complaint


@pytest.mark.parametrize(
    ("function", "right", "wrong", "complaint"),
    [
        (Dispatcher.begin, "_position = restored", "_position = self.counted", "lost or applied twice|other weights"),
        (Dispatcher._next, "(self.open and any(", "(False and any(", "other weights"),
        pytest.param(
            supervising._unreported_failure,
            "and state.waits_for_the_loop and",
            "and False and",
            "for a hang|stands still",
            marks=pytest.mark.soak,
        ),
    ],
)
def test_it_catches_a_bug_planted_in_the_way_of_a_loops_calls(plant, function, right, wrong, complaint):
    plant(function, right, wrong)
    with pytest.raises(AssertionError, match=complaint):
        simulate(5000, has_a_loop=True)
