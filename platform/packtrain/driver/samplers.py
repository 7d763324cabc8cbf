"""Keeping a run's samplers in step with the cluster: starting them, replacing the lost ones, and making room.

A sampler has devices of its own where the cluster has some free. With `sampler.shared`, and also whenever none is free,
samplers take turns with the ranks on the ranks' devices. So sampling can go on for as long as training can.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray.exceptions import RayError, RayTaskError

from packtrain.cluster.demand import Demand
from packtrain.cluster.sampler_places import ClusterView, SamplerPlace, places_beside, reserve
from packtrain.driver.launching import device_of
from packtrain.driver.requests import Requests
from packtrain.driver.sampler_connection import SamplerConnection, SamplerLost
from packtrain.errors import InputError, RunError
from packtrain.node.calls import OfferWeights
from packtrain.node.host import stated_threads, usable_cores
from packtrain.plugins.graders import GraderCode
from packtrain.recipe.sampling import Rollouts
from packtrain.runs.recorder import Recorder
from packtrain.sampling.grading import Grade

_LOOK_SECONDS = 1.0
_EMBEDDED_LOOK_SECONDS = 5.0  # its one node never changes, and each look takes a core from the ranks
_RANKS_FIRST_SECONDS = 15.0  # for which a device must stay free, before a sampler beyond the minimum takes it
_YIELDING_SECONDS = 5.0  # for which the ranks wait for nodes, before a sampler gives them its devices
_SETTLING_SECONDS = 2.0  # until Ray's count of the free devices shows a reservation, or its end
_CLOSING_SECONDS = 10.0
_MOST_ERRORS = 3  # in a row, that samplers have raised
_MOST_LOSSES = 8  # in a row, without a finished batch between


class SamplerFleet:
    """Owns the samplers that serve `requests.sampling`. Use it in a `with`, around the ranks' drivers."""

    def __init__(self, recorder: Recorder, requests: Requests, embedded: bool, starts_at_once: bool) -> None:
        """With `starts_at_once`, samplers get their devices before the ranks do. Else the first job starts them."""
        recipe = recorder.prepared.recipe
        self._recorder = recorder
        self._requests = requests
        self._queue = requests.sampling
        self._embedded = embedded
        self._settings = recipe.sampler
        self._is_wanted = starts_at_once
        self._device = device_of(recipe, embedded)
        self._unit = "GPU" if self._device == "cuda" else "CPU"
        self._resources = {self._unit: self._settings.tensor}
        self._accelerators = recipe.parallel.accelerators
        self._fewest, self._most = (0, 0) if self._settings.shared else self._settings.replica_range
        if embedded and self._device == "cpu":  # its logical CPUs never run out, but the real cores do
            self._most = max(self._fewest, min(self._most, usable_cores() // 2))
        self._demand = Demand(f"{recorder.folder.location} samplers", self._resources, self._accelerators)
        self._samplers: list[SamplerConnection] = []
        self._numbers = itertools.count(1)
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        self._changed_at = self._was_full_at = time.monotonic()
        self._places_beside: tuple[int, list[SamplerPlace]] = -1, []  # with the count of the ranks' generations
        self._errors = self._losses = 0
        self._thread = threading.Thread(target=self._keep_in_step, daemon=True)

    def __enter__(self) -> SamplerFleet:
        if self._is_wanted:
            view = self._view()
            spare = sum(view.total.values()) - self._fewest_ranks()
            for _ in range(min(self._fewest, int(spare // self._settings.tensor))):
                self._start_on_free_devices(view)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        for sampler in list(self._samplers):
            self._queue.retire(sampler)
            sampler.end()
        # No thread may be inside Ray when the caller shuts that down. One that still waits for a first job is not.
        for thread in (self._thread, *self._threads) if self._is_wanted or self._queue.is_used.is_set() else ():
            thread.join(_CLOSING_SECONDS)
        self._demand.close()

    def _view(self) -> ClusterView:
        return ClusterView.now(self._unit, self._accelerators)

    def _fewest_ranks(self) -> int:
        return self._recorder.prepared.recipe.at(self._requests.iteration + 1).parallel.device_range[0]

    def _keep_in_step(self) -> None:
        while not (self._is_wanted or self._closed.is_set() or self._queue.is_used.wait(_LOOK_SECONDS)):
            pass
        if not (self._embedded or self._closed.is_set()) and self._most:
            self._demand.set(self._most)
        while not self._closed.is_set():
            try:
                self._adjust()
            except Exception as error:
                if not self._closed.is_set():
                    self._queue.fail_the_waiting(error)
            is_settled = self._embedded and any(each.is_ready for each in self._samplers)
            with self._changed:
                if not self._closed.is_set():
                    self._changed.wait(
                        _EMBEDDED_LOOK_SECONDS if is_settled else _LOOK_SECONDS / (1 if self._samplers else 5)
                    )

    def _adjust(self) -> None:
        now = time.monotonic()
        view = self._view()
        for sampler in [each for each in self._samplers if each.place.node not in view.total]:
            self._retire(sampler, "its node is draining or gone")
        staying = [each for each in self._samplers if not each.is_retiring]
        own = [each for each in staying if not each.is_shared]
        if not self._requests.ranks_are_ready:
            self._was_full_at = now
            waited = time.time() - (self._recorder.waiting_since or time.time())
            would_help = sum(view.total.values()) >= self._fewest_ranks()
            if own and would_help and min(waited, now - self._changed_at) > _YIELDING_SECONDS:
                self._retire(own[-1], "the ranks need its devices")
                own[-1].end()  # it may be waiting for weights from those very ranks, so it cannot finish first
            return
        if self._errors >= _MOST_ERRORS and not self._queue.has_waiting_jobs:
            return
        if view.node_with_room(self._settings.tensor) is None:
            self._was_full_at = now
        may_take_more = self._embedded or now - self._was_full_at > _RANKS_FIRST_SECONDS
        if len(own) < (self._most if may_take_more else self._fewest) and self._start_on_free_devices(view):
            return
        shared = [each for each in staying if each.is_shared]
        if any(each.is_ready for each in own):
            for sampler in shared:
                self._retire(sampler, "another has devices of its own")
        elif not own and (self._settings.shared or now - self._changed_at > _SETTLING_SECONDS):
            self._share_the_ranks_devices(shared, view)

    def _start_on_free_devices(self, view: ClusterView) -> bool:
        node = view.node_with_room(self._settings.tensor)
        if node is None or (place := reserve(node, self._resources)) is None:
            return False
        view.free[node] -= self._settings.tensor
        self._start(place, view)
        return True

    def _share_the_ranks_devices(self, present: list[SamplerConnection], view: ClusterView) -> None:
        """Have a sampler on each place beside the ranks, as far as `sampler.replicas` allows."""
        generation = self._recorder.generations.count
        if self._places_beside[0] != generation:
            answers = self._requests.ask_until(OfferWeights(frees_memory=True), self._closed)
            offers = [each.value for each in sorted(answers, key=lambda each: each.rank)]
            self._places_beside = generation, places_beside(offers, self._settings.tensor)
        if not (places := self._places_beside[1]):
            raise InputError(
                f"sampler.tensor is {self._settings.tensor}, but no node has that many free GPUs, or that many of the "
                "ranks'; lower it, or add a node"
            )
        for sampler in [each for each in present if each.place not in places]:
            self._retire(sampler, "the ranks have moved")
        taken = [each.place for each in self._samplers if each.is_shared]
        most = self._settings.replica_range[1] if self._settings.replicas or not self._settings.shared else len(places)
        for place in [each for each in places if each not in taken and each.node in view.total][
            : max(most - len(taken), 0)
        ]:
            if not self._settings.shared:
                text = "no device is free for a sampler, so it takes turns with the ranks on theirs"
                self._requests.tell("sampler_warning", f"warning: {text}", cause=text)
            self._start(place, view)

    def _start(self, place: SamplerPlace, view: ClusterView) -> None:
        threads = self._settings.tensor
        if self._device == "cpu" and (self._embedded or place.is_shared):
            threads = int(view.total[place.node]) // (1 if place.is_shared else self._most)
        start = functools.partial(place.start, device=self._device, most_threads=stated_threads() or max(threads, 1))
        with self._changed:
            if self._closed.is_set():
                return place.release()
            sampler = SamplerConnection(
                next(self._numbers), place, self._requests, self._recorder.folder.location, start
            )
            self._samplers = [*self._samplers, sampler]
            thread = threading.Thread(target=self._run_a_sampler, args=(sampler,), daemon=True)
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
            thread.start()
        self._changed_at = time.monotonic()

    def _retire(self, sampler: SamplerConnection, reason: str) -> None:
        if not sampler.is_retiring:
            sampler.is_retiring = True
            self._changed_at = time.monotonic()
            self._requests.tell(
                "sampler_ended", f"sampler {sampler.number} ends, since {reason}", sampler=sampler.number
            )
            self._queue.retire(sampler)
            if not sampler.is_ready:
                sampler.end()

    def _run_a_sampler(self, sampler: SamplerConnection) -> None:
        try:
            sampler.start()
            self._queue.serve(sampler, self._note_success)
        except Exception as error:
            self._note_failure(sampler, error)
        finally:
            with self._changed:
                sampler.end()
                self._samplers = [each for each in self._samplers if each is not sampler]
                self._changed_at = time.monotonic()
                self._changed.notify_all()

    def _note_success(self) -> None:
        self._errors = self._losses = 0

    def _note_failure(self, sampler: SamplerConnection, error: Exception) -> None:
        """Record why a sampler is gone. If another would only fail alike, fail the jobs that wait for one."""
        if self._closed.is_set() or sampler.is_retiring:
            return
        raised = error.cause if isinstance(error, RayTaskError) else error
        is_a_loss = isinstance(raised, RayError | SamplerLost)
        cause = "its process or its node is gone" if isinstance(raised, RayError) else str(raised) or repr(raised)
        self._losses += 1
        self._errors += _MOST_ERRORS if isinstance(raised, InputError | RunError) else not is_a_loss
        text = f"fault: sampler {sampler.number} on node {sampler.place.node[:8]} was lost: {cause[-2000:]}"
        self._requests.tell("sampler_lost", text, sampler=sampler.number, node=sampler.place.node, cause=cause[-2000:])
        if isinstance(raised, InputError | RunError):
            self._queue.fail_the_waiting(type(raised)(cause))
        elif self._errors >= _MOST_ERRORS or self._losses >= _MOST_LOSSES:
            detail = cause if is_a_loss else str(error)[-4000:]
            self._queue.fail_the_waiting(
                RunError(f"{self._losses} samplers in a row have failed, the last so: {detail}")
            )

    def grade(self, code: GraderCode, section: Rollouts, answers: Sequence[tuple[Any, str]]) -> list[Grade]:
        """Call the reward function on each record and text, divided among the samplers' nodes."""
        count = max(sum(each.is_ready for each in self._samplers), 1)
        size = -(-len(answers) // count)
        settings = code, section.workers, section.timeout

        def grade_a_share(number: int) -> list[Grade]:
            share = answers[number * size : (number + 1) * size]
            for _ in range(_MOST_LOSSES):
                sampler = self._a_ready_sampler(number)
                with contextlib.suppress(RayError, SamplerLost):
                    return sampler.call("grade", *settings, share, section.failed_reward is None)
                self._retire(sampler, "it was lost while it ran the reward function")
                sampler.is_ready = False
            raise RunError(f"{_MOST_LOSSES} samplers in a row were lost while they ran {code.name}")

        with ThreadPoolExecutor(count) as threads:
            return [grade for share in threads.map(grade_a_share, range(count)) for grade in share]

    def _a_ready_sampler(self, number: int) -> SamplerConnection:
        while not (ready := [each for each in self._samplers if each.is_ready]):
            if self._closed.is_set() or self._errors >= _MOST_ERRORS:
                raise RunError("no sampler is left to run the reward function; the log says why they were lost")
            time.sleep(0.1)
        return ready[number % len(ready)]
