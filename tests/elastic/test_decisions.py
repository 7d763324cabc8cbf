"""The controller's arithmetic: placements, snapshots, hangs, blame and retries."""

import itertools
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from packtrain.checkpoint.snapshot import Snapshot
from packtrain.checkpoint.state import Progress, Shard
from packtrain.elastic.faults import Retries, root_cause
from packtrain.elastic.groups import GroupStatus, RankStatus
from packtrain.elastic.placement import choose_nodes
from packtrain.elastic.snapshots import newest_complete
from packtrain.elastic.watchdog import Watchdog
from packtrain.node.messages import Failure, FailureKind, Heartbeat


@given(st.dictionaries(st.sampled_from("abcde"), st.integers(0, 4)), st.integers(1, 6), st.integers(1, 3))
def test_a_placement_is_as_many_whole_replicas_as_fit(capacity, replicas, stages):
    nodes = choose_nodes(capacity, {}, replicas, stages)
    assert len(nodes) == min(replicas, sum(capacity.values()) // stages) * stages
    assert Counter(nodes) <= Counter(capacity)


@given(
    st.dictionaries(st.sampled_from("abcde"), st.integers(0, 7)),
    st.integers(1, 3),
    st.integers(1, 2),
    st.integers(2, 4),
)
def test_replicas_that_share_experts_come_together_and_on_one_node_where_they_can(capacity, steps, stages, step):
    nodes = choose_nodes(capacity, {}, steps * step, stages, step=step)
    assert len(nodes) == min(steps, sum(capacity.values()) // (stages * step)) * stages * step
    assert Counter(nodes) <= Counter(capacity)
    on_one_node = sum(len(set(nodes[at : at + step])) == 1 for at in range(0, len(nodes), step))
    assert on_one_node == min(len(nodes) // step, sum(room // step for room in capacity.values()))


def test_nodes_in_use_are_kept():
    assert choose_nodes({"a": 4, "b": 1}, {"b": 1}, 2, 1) == ("a", "b")


def test_only_a_snapshot_that_is_complete_for_one_iteration_is_chosen():
    def part(iteration, rank, generation=1):
        return Snapshot(generation, rank, 2, iteration % 2, Progress(iteration), Shard("", 0, ()))

    held = {
        "a": [part(4, 0), part(5, 0), part(6, 0)],
        "b": [part(4, 1), part(4, 0), part(5, 1), part(6, 1, generation=2)],
    }
    assert [snapshot.progress.iteration for snapshot, _ in newest_complete(held, latest=9).parts] == [5, 5]
    assert [nodes for _, nodes in newest_complete(held, latest=4).parts] == [["a", "b"], ["b"]]
    assert newest_complete({"a": held["a"]}, latest=9) is None


def test_any_mixture_of_surviving_copies_is_used_and_the_reading_is_spread_over_them():
    parts = [Snapshot(1, rank, 7, 0, Progress(4), Shard("", 0, ())) for rank in range(7)]
    held = {node: [parts[(node - back) % 7] for back in range(3)] for node in range(7)}
    for lost in itertools.chain(*(itertools.combinations(range(7), count) for count in range(6))):
        left = {node: each for node, each in held.items() if node not in lost}
        found = newest_complete(left, latest=4)
        assert bool(found) == (not any({node, (node + 1) % 7, (node + 2) % 7} <= set(lost) for node in range(7)))
        if found:
            holders = found.holders(draining=())
            assert all(part in left[holders[part.key]] for part in parts)
    everywhere = newest_complete(dict.fromkeys("abcd", parts), latest=4)
    assert sorted(Counter(everywhere.holders(draining={"a"}).values()).items()) == [("b", 3), ("c", 2), ("d", 2)]


def two_ranks(activity="training", steps=5, **second):
    return [
        RankStatus(10, Heartbeat(activity, steps, True, "all_reduce")),
        RankStatus(11, Heartbeat(activity, steps, False, "f"), **second),
    ]


def watching(iteration_seconds):
    """A function from the ranks of one group, and the time, to the hang that is found."""
    watchdog = Watchdog().after_iteration(iteration_seconds)

    def check(ranks, now):
        nonlocal watchdog
        groups = [GroupStatus(1, "a", generation=1, state="running", ranks=dict(enumerate(ranks)))]
        watchdog = watchdog.after_seeing(groups, now)
        return watchdog.hang(groups, now, stated=None)

    return check


def test_the_time_out_follows_the_runs_own_iterations_and_names_the_rank_that_others_wait_for():
    check = watching(20)
    assert [check(two_ranks(), now) for now in (0, 99)] == [None, None]
    assert check(two_ranks(steps=6), 150) is None
    assert check(two_ranks(steps=6), 251) == Failure("hang", 1, "nothing has advanced for 101 s, and it is in f")


def test_a_long_compile_save_or_evaluation_is_no_hang_but_a_stopped_process_is():
    for activity in ("starting", "first iteration", "compiling", "saving", "validating"):
        check = watching(1)
        assert [check(two_ranks(activity, silent_s=60), now) for now in (0, 1000)] == [None, None]
        assert check(two_ranks(activity, silent_s=11, stopped=True), 1001).rank == 1


def test_of_ranks_whose_hosts_all_block_the_one_whose_gpu_waits_for_no_other_is_named():
    def blamed(*heartbeats):
        ranks, check = [RankStatus(10, each) for each in heartbeats], watching(1)
        return check(ranks, 0) or check(ranks, 11)

    waiting = Heartbeat("training", 3, True, "read")
    in_kernel = Heartbeat("training", 5, False, "read", device_busy=True)
    assert blamed(waiting, in_kernel).rank == 1
    assert "its GPU is not finishing" in blamed(waiting, in_kernel).cause
    assert blamed(waiting, in_kernel, Heartbeat("training", 6, False, "f")).rank == 2


def test_the_cause_is_blamed_and_not_the_collectives_that_it_broke():
    broken = [Failure(FailureKind.COLLECTIVE, rank, "") for rank in (0, 1)]
    assert root_cause([broken[0], Failure(FailureKind.CRASH, 3, ""), broken[1]]).rank == 3


def test_the_first_cause_is_kept():
    assert root_cause([Failure(FailureKind.MEMORY, 1, ""), Failure(FailureKind.GROUP, None, "")]).kind == "memory"
    aborted = [Failure(FailureKind.DEVICE, 2, "ECC"), *(Failure(FailureKind.CRASH, n, "SIGABRT") for n in (2, 0))]
    assert root_cause(aborted) == aborted[0]


def reasons(failure, furthest_iterations):
    retries = Retries()
    return [(retries := retries.after(failure, furthest)).reason_to_end(failure) for furthest in furthest_iterations]


def test_ranks_that_cannot_connect_get_one_more_try():
    assert list(map(bool, reasons(Failure(FailureKind.NETWORK, 0, "no answer"), [0, 0]))) == [False, True]


def test_a_run_that_advances_never_runs_out_of_retries_and_one_that_does_not_ends_soon():
    ends = reasons(Failure(FailureKind.CRASH, 2, "it died"), [*range(1000), *[999] * 5])
    assert list(map(bool, ends)) == [False] * 1004 + [True]
    assert "`packtrain plan` lists" in reasons(Failure(FailureKind.MEMORY, 0, "out of memory"), [5])[0]
