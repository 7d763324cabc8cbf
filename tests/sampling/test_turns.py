"""The rules by which samplers and steps take turns, with samplers that only note what they are asked."""

import contextlib
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from packtrain import RunError
from packtrain.sampling.jobs import Answer, Job
from packtrain.sampling.turns import SamplingQueue
from tests.support.cluster import eventually


class Lost(Exception):
    pass


class Ranks(contextlib.ExitStack):
    def __init__(self, staleness):
        super().__init__()
        self.staleness, self.iteration, self.is_stepping = staleness, 0, False
        self.queue = SamplingQueue(lambda: self.iteration)
        self.samplers, self.violations = [], []

    def step(self, during=lambda: None):
        with self.queue.turn(self.staleness):
            self.is_stepping = True
            self.violations += [
                "a shared sampler is awake" for each in self.samplers if each.is_shared and each.is_awake
            ]
            result = during()
            self.is_stepping = False
            self.iteration += 1
        return result

    def add(self, **options):
        self.samplers.append(sampler := NotingSampler(self, **options))

        def serve():
            with contextlib.suppress(Lost):
                self.queue.serve(sampler)
            sampler.is_awake = False

        thread = threading.Thread(target=serve, daemon=True)
        thread.start()
        self.callback(thread.join)
        self.callback(self.queue.retire, sampler)
        return sampler

    def sample(self, *numbers):
        return [each.result(30) for each in self.queue.submit([Job((number,), 1, frozenset()) for number in numbers])]


class NotingSampler:
    def __init__(self, ranks, is_shared=False, work=lambda what: None):
        self._ranks, self._work, self.is_shared = ranks, work, is_shared
        self.held, self.is_awake, self.batches, self.loads = None, False, [], 0

    def load(self):
        self.is_awake, self.held, iteration = True, None, self._ranks.iteration
        self._work("load")
        if self._ranks.is_stepping or self._ranks.iteration != iteration:
            self._ranks.violations.append("the weights changed during a load")
        self.held, self.loads = iteration, self.loads + 1
        return iteration

    def generate(self, jobs):
        self.is_awake = True
        self._work("generate")
        if self._ranks.iteration + self._ranks.is_stepping - self.held > self._ranks.staleness:
            self._ranks.violations.append("the weights are too old")
        self.batches.append([job.prompt[0] for job in jobs])
        return [[Answer([job.prompt[0], self.held], [], True)] for job in jobs]

    def sleep(self):
        self.is_awake = False


def test_between_steps_a_sampler_takes_the_newest_weights_once():
    with Ranks(staleness=3) as ranks:
        sampler = ranks.add()
        for iteration in range(3):
            assert [each.iteration for each in (*ranks.sample(1), *ranks.sample(2))] == [iteration] * 2
            ranks.step()
        assert sampler.loads == 3


def test_sampling_overlaps_with_a_step_on_the_weights_before_it():
    with Ranks(staleness=1) as ranks:
        ranks.add()
        ranks.sample(0)
        assert [ranks.step(lambda: ranks.sample(1)[0].iteration) for _ in range(4)] == [0, 1, 2, 3]


@pytest.mark.parametrize("options", [{"staleness": 0}, {"staleness": 1, "is_shared": True}])
def test_without_staleness_or_on_shared_devices_a_job_waits_for_the_step(options):
    with Ranks(options.pop("staleness")) as ranks:
        ranks.add(**options)
        ranks.sample(0)

        def submit_and_wait_a_moment():
            (result,) = ranks.queue.submit([Job((1,), 1, frozenset())])
            time.sleep(0.1)
            return result

        assert ranks.step(submit_and_wait_a_moment).result(30).iteration == 1
        assert ranks.violations == []


def test_calls_that_wait_for_a_sampler_share_one_batch():
    is_free = threading.Event()
    with Ranks(staleness=1) as ranks, ThreadPoolExecutor(11) as threads:
        sampler = ranks.add(work=lambda _: is_free.wait())
        results = threads.map(ranks.sample, range(11))
        eventually(lambda: len(ranks.queue._waiting) == 11, "calls")
        is_free.set()
        assert [each.answers[0].tokens[0] for (each,) in results] == list(range(11))
    assert list(map(len, sampler.batches)) == [11]


def test_idle_samplers_divide_the_jobs_evenly():
    all_at_work = threading.Barrier(3)
    with Ranks(staleness=1) as ranks:
        samplers = [ranks.add(work=lambda _: all_at_work.wait(30)) for _ in range(3)]
        eventually(lambda: len(ranks.queue._samplers) == 3, "samplers")
        ranks.sample(*range(11))
    assert sorted(len(batch) for each in samplers for batch in each.batches) == [3, 4, 4]


@pytest.mark.parametrize("seed", range(4))
def test_under_random_timing_and_losses_each_job_is_answered_once_within_the_staleness(seed):
    draw = random.Random(seed)

    def work(_):
        time.sleep(draw.random() / 500)
        if draw.random() < 0.1:
            ranks.add(is_shared=draw.random() < 0.3, work=work)
            raise Lost

    def episode(first):
        for number in range(first, first + 10):
            (sampled,) = ranks.sample(number)
            assert sampled.answers[0].tokens == [number, sampled.iteration]

    with Ranks(staleness=seed % 3) as ranks, ThreadPoolExecutor(5) as threads:
        for _ in range(2):
            ranks.add(work=work)
        episodes = [threads.submit(episode, first) for first in range(0, 50, 10)]
        while not all(each.done() for each in episodes):
            ranks.step(lambda: time.sleep(draw.random() / 500))
        assert [each.result() for each in episodes] == [None] * 5
    assert ranks.violations == [] and ranks.iteration > 1
    assert sorted(number for each in ranks.samplers for batch in each.batches for number in batch) == list(range(50))


def test_the_end_of_the_run_fails_the_waiting_jobs_and_all_later_ones():
    queue = SamplingQueue(lambda: 0)
    (result,) = queue.submit([Job((1,), 1, frozenset())])
    queue.fail_the_waiting(RunError("the run was stopped"), for_good=True)
    assert "stopped" in str(result.exception(0))
    with pytest.raises(RunError, match="stopped"):
        queue.submit([Job((1,), 1, frozenset())])
