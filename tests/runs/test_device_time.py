import pytest

from packtrain.runs.records.device_time import DeviceTime
from packtrain.runs.records.tally import Tally

HOUR = 3600.0


class Timeline:
    """A driver's tally on a clock that the test moves, in hours."""

    def __init__(self, previous=None):
        self.now = 0.0
        self.devices = DeviceTime(previous, lambda: self.now * HOUR)
        self.tally = Tally(self.devices)

    def start_ranks(self, devices, restored, reached, hours):
        self.tally.roll_back(reached, restored)
        self.devices.hold(devices)
        self.now += hours
        self.tally.resume()

    def train(self, iterations, devices):
        for iteration in iterations:
            self.now += 1
            self.tally.add(record(iteration, devices))

    def totals(self):
        return pytest.approx([self.tally.summary()[key] for key in ("device_hours", "lost_device_hours")])


def record(iteration, devices):
    return {"iteration": iteration, "iteration_ms": HOUR * 1000, "world_size": devices, "tokens": 1}


def test_repeated_iterations_and_pauses_are_lost_and_a_wait_costs_nothing():
    run = Timeline()
    run.now += 5  # preparing the data
    run.start_ranks(7, restored=0, reached=0, hours=0.5)
    run.train([1, 2, 3], 7)
    assert run.totals() == [7 * 3.5, 0]
    run.now += 0.25
    run.tally.interrupt("a node was lost")
    assert run.totals() == [7 * 3.75, 7 * 0.25]
    run.devices.hold(0)
    run.now += 100
    run.start_ranks(3, restored=1, reached=3, hours=0.5)
    run.train([2, 3], 3)
    run.tally.interrupt("a stop was requested", fault=False)
    run.now += 0.5  # the last checkpoint
    assert run.totals() == [7 * 3.75 + 3 * 3, 7 * 0.25 + 7 * 2 + 3 * 0.5]


def test_a_new_driver_adds_what_the_killed_one_had_not_counted():
    run = Timeline({"device_hours": 50.0, "lost_device_hours": 2.0, "iteration": 9})
    run.devices.inherit(lambda first: [record(n, 5) for n in range(first, 14)], checkpoint=10)
    run.tally.interrupt("the last driver was lost")
    run.start_ranks(2, restored=12, reached=13, hours=0.5)
    run.train([13], 2)
    assert run.totals() == [50 + 4 * 5 + 2 * 1.5, 2 + 5 + 2 * 0.5]
