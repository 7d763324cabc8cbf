"""The benchmark of a spot trace runs, and its books add up."""

import pytest

from benchmarks import spot_simulation as spot
from benchmarks.spot_cluster import CUT_SHORT, IDLE, KEPT, PAUSED, REPEATED, SLOWER, USES
from benchmarks.spot_traces import NodeEvent, changes, nodes_at, read_trace, scaled_down, seeded_trace

ASSUMED = spot.Assumptions()


def cluster_of(nodes, *later):
    first = [NodeEvent(0.0, "add", f"n{number}") for number in range(nodes)]
    return first + [NodeEvent(seconds, kind, f"n{number}") for seconds, kind, number in later]


@pytest.mark.parametrize("policy", [spot.EARLIER, spot.RESTARTS, pytest.param(spot.DEVICES, marks=pytest.mark.slow)])
def test_every_rented_second_is_booked_once(policy):
    trace = seeded_trace(3, hours=1, fewest_nodes=3, most_nodes=12)
    cluster = spot.simulate(trace, spot.POLICIES[policy], ASSUMED)
    assert set(cluster.device_seconds) <= set(USES)
    assert cluster.device_seconds.total() == pytest.approx(spot.rented_device_seconds(trace))
    assert min(cluster.device_seconds[use] for use in (CUT_SHORT, PAUSED, IDLE)) > 0
    assert min(cluster.device_seconds.values()) >= 0


def test_a_quiet_cluster_loses_only_its_start_and_the_node_that_makes_no_whole_replica():
    cluster = spot.simulate(cluster_of(9, (1000, "add", 9)), spot.POLICIES[spot.EARLIER], ASSUMED)
    training = 1000 - ASSUMED.ready_seconds - ASSUMED.restart_seconds - ASSUMED.compiling_seconds
    assert cluster.device_seconds[KEPT] == pytest.approx(64 * training, rel=0.01)
    assert cluster.device_seconds[IDLE] == pytest.approx(8 * training, rel=0.01)
    assert cluster.device_seconds[REPEATED] == cluster.device_seconds[SLOWER] == 0


def test_nodes_that_take_all_copies_with_them_cost_the_work_since_the_last_checkpoint():
    trace = cluster_of(12, *((3000, "remove", number) for number in range(8)), (3400, "add", 12))
    earlier, timed = (spot.simulate(trace, spot.POLICIES[name], ASSUMED) for name in (spot.EARLIER, spot.RESTARTS))
    assert earlier.counts["returns to a checkpoint"] == timed.counts["returns to a checkpoint"] == 1
    assert earlier.device_seconds[REPEATED] > 96 * 2700
    assert 0 < timed.device_seconds[REPEATED] < 96 * 600


@pytest.mark.slow
def test_the_command_prints_both_targets(capsys):
    spot.main(["--hours", "0.5", "--draws", "1"])
    assert [line.split(":")[0] for line in capsys.readouterr().out.splitlines()[-3::2]] == [
        "repeated work",
        "lost device time",
    ]


def test_a_trace_is_read_in_seconds_and_a_bad_line_is_named(tmp_path):
    path = tmp_path / "trace.csv"
    path.write_text("0,add,a\n1500,remove,a\n")
    assert read_trace(path) == [(0, "add", "a"), (1.5, "remove", "a")]
    for line, complaint in (("9,drop,a", "expected a line"), ("9,remove,b", "b is not"), ("1,add,b", "earlier")):
        path.write_text(f"5,add,a\n{line}\n")
        with pytest.raises(ValueError, match=f"line 2: .*{complaint}"):
            read_trace(path)


def test_a_stretch_is_scaled_to_a_few_nodes_and_a_change_a_minute_and_keeps_losses_of_several():
    small = scaled_down(seeded_trace(0), start=3600, seconds=1200, most_nodes=4)
    assert (len(changes(small)), small[-1].seconds < 1200) == (19, True)
    assert {len(nodes_at(small, event.seconds)) for event in small} == {1, 2, 3, 4}
    assert {len(change) for change in changes(small) if change[0].kind == "remove"} == {1, 2}
