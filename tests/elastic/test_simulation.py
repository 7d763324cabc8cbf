"""The controller under seeded faults. `python -m benchmarks.simulation` is the long run."""

import inspect

import pytest

from packtrain.elastic import controller, dispatch
from tests.support.simulator.trial import FAULTS, simulate


def test_no_sample_or_state_is_lost_and_the_run_never_stands_still():
    counts = simulate(1500)
    assert [kind for kind in FAULTS if not counts[kind]] == []
    assert (counts["most ranks"], counts["set aside"] > 0, counts["ended: complete"] > 10) == (512, True, True)


def test_replicas_that_share_experts_come_and_go_together():
    assert simulate(500, shares_experts=True)["ended: complete"] > 2


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("newest_complete(trusted, state.iteration)", "newest_complete(trusted, 10**9)", "records"),
        ("spared=snapshot.generation if snapshot else None", "spared=None", "gave up the state"),
        (
            "found.iteration >= state.newest_checkpoint",
            "found.iteration > state.newest_checkpoint + 1",
            "(given|gave) up",
        ),
        ("0 < each.replicated <= state.iteration", "0 <= each.replicated", "gave up the state"),
        ("elif state.groups_are_fresh and (", "elif False and (", "stands still"),
    ],
)
def test_it_catches_a_bug_planted_in_the_controller(right, wrong, complaint):
    source, planted = inspect.getsource(controller), {}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), planted)
    with pytest.raises(AssertionError, match=complaint):
        simulate(1500, step=planted["step"])


def test_no_step_of_a_loop_is_lost_or_applied_twice():
    counts = simulate(500, dispatcher=dispatch.Dispatcher)
    assert min(counts[key] for key in ("steps trained again", "answers", "kill_driver", "ended: complete")) > 0


@pytest.mark.parametrize(
    ("module", "right", "wrong", "complaint"),
    [
        (dispatch, "self._position = restored", "self._position = self.counted", "lost or applied twice|other weights"),
        (dispatch, "(self.open and any(", "(False and any(", "other weights"),
        pytest.param(
            controller,
            "and state.waits_for_the_loop and",
            "and False and",
            "for a hang|stands still",
            marks=pytest.mark.soak,
        ),
    ],
)
def test_it_catches_a_bug_planted_in_the_way_of_a_loops_calls(module, right, wrong, complaint):
    source, planted = inspect.getsource(module), {"step": controller.step, "Dispatcher": dispatch.Dispatcher}
    assert source.count(right) == 1
    exec(source.replace(right, wrong), planted)
    with pytest.raises(AssertionError, match=complaint):
        simulate(5000, step=planted["step"], dispatcher=planted["Dispatcher"])
