"""The driver's end of one sampler. It tells the sampler where the ranks are, and never sees any weights."""

from __future__ import annotations

import contextlib
import functools
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from packtrain.cluster.agent_connection import provide_bundle
from packtrain.cluster.sampler_places import SamplerPlace
from packtrain.data.steps.reading import read_rows
from packtrain.driver.launching import bundle_of
from packtrain.driver.requests import Requests, ScoreRequest
from packtrain.errors import RunError
from packtrain.node.calls import OfferWeights, RankAnswer, ReadWeights
from packtrain.recipe.inputs import INITIAL_ADAPTER, INITIAL_WEIGHTS
from packtrain.sampling.engine import SampledModel
from packtrain.sampling.jobs import Answer, Job
from packtrain.storage.location import Location

_PING_SECONDS = 5.0
_MOST_MISSED_PINGS = 24  # a library may hold Python's lock for a long while
_MOST_FAILED_LOADS = 8  # in a row
_FIRST_LOADS, _RECORDED_EVERY = 10, 100  # of a sampler, which get an event
_TRIAL_TOKENS = 8
# The mean gap between a sampler's and the ranks' log-probabilities that is still rounding. Wrong weights give several.
_LARGEST_GAP = 0.25
_UPLOADING = threading.Lock()


class SamplerLost(Exception):
    pass


class SamplerConnection:
    """Starts a sampler's actor, and is the `SamplerHandle` for it."""

    def __init__(
        self, number: int, place: SamplerPlace, requests: Requests, run: Location, start: Callable[..., Any]
    ) -> None:
        self.number = number
        self.place = place
        self.is_shared = place.is_shared
        self.is_ready = False
        self.is_retiring = False
        self._requests = requests
        self._run = run
        self._actor = start(f"run={run.name}, sampler={number}")
        self._warming = self._actor.warm_up.remote()
        self._ended = threading.Event()
        self._model: SampledModel | None = None
        self._needs_a_trial = False
        self._loads = self._failed_loads = 0

    def call(self, method: str, *arguments: Any) -> Any:
        if self._ended.is_set():  # Ray may have been shut down since
            raise SamplerLost("the run has ended it")
        return self._get(getattr(self._actor, method).remote(*arguments))

    def _get(self, call: Any) -> Any:
        """Wait for a call's result, however long it takes, as long as the sampler answers its pings."""
        ping = None
        missed = 0
        while not ray.wait([call], timeout=_PING_SECONDS)[0]:
            missed = missed + 1 if ping and not ray.wait([ping], timeout=0)[0] else 0
            ping = ping if missed else self._actor.ping.remote()
            if self._ended.is_set() or missed > _MOST_MISSED_PINGS:
                raise SamplerLost(f"it has not answered for {missed * _PING_SECONDS:.0f} s")
        return ray.get(call)

    def start(self) -> None:
        """Get the sampler ready, once the ranks are up and have settled the precision.

        A shared sampler builds its engine only in its first `load`, when no step needs the devices' memory.
        """
        self._requests.ask_until(ReadWeights((), "fp32"), self._ended)
        self._get(self._warming)
        if not self.is_shared:
            self._start_the_engine(self._wanted_model())
        self.is_ready = True

    def _wanted_model(self) -> SampledModel:
        prepared = self._requests.prepared
        recipe = prepared.recipe
        config = prepared.config_at(self._requests.iteration + 1)  # a phase may change the positions' encoding
        if self._model and self._model.config is config:
            return self._model
        files = prepared.tokenizer_files() | {"tokenizer.json": prepared.data.codec.definition.encode()}
        longest = max(phase.seq_len for phase in prepared.data.plan.phases)
        return SampledModel(config, self._requests.precision, recipe.seed, longest, files, recipe.sampler)

    def _start_the_engine(self, model: SampledModel) -> None:
        self._model = model
        engine, problem = self.call("start", model, self._inputs)
        if problem:
            self._warn(f"vLLM did not start, so sampler {self.number} uses Transformers: {problem}")
        self._needs_a_trial = engine == "vLLM"
        where = f"node {self.place.node[:8]}" + ", in turns with the ranks on their devices" * self.is_shared
        facts = {"sampler": self.number, "node": self.place.node, "pid": self.call("ping"), "engine": engine}
        self._requests.tell("sampler", f"sampler {self.number}: {engine}, on {where}", **facts, shared=self.is_shared)

    @functools.cached_property
    def _inputs(self) -> dict[str, Path]:
        """The folders on the sampler's node from which it reads the frozen weights, if the model has any."""
        prepared = self._requests.prepared
        has_frozen = any(spec.is_frozen for spec in prepared.config.parameters.values())
        named = {INITIAL_WEIGHTS: prepared.weights_digest, INITIAL_ADAPTER: prepared.adapter} if has_frozen else {}
        bundles = {key: bundle_of(prepared, key) for key, is_there in named.items() if is_there}
        return {
            key: provide_bundle(each, self._actor, self._get, self._run, _UPLOADING) for key, each in bundles.items()
        }

    def load(self) -> int | None:
        answers: list[RankAnswer] = self._requests.ask_until(OfferWeights(self.is_shared), self._ended)
        if (model := self._wanted_model()) is not self._model:
            self._start_the_engine(model)
        iteration = answers[0].iteration
        outcome = self.call("load", [each.value for each in answers], iteration)
        self._failed_loads = self._failed_loads + 1 if isinstance(outcome, str) else 0
        if self._failed_loads == _MOST_FAILED_LOADS:
            raise RunError(f"{outcome}; a sampler's node must be able to reach any port of the ranks' nodes")
        if self._failed_loads:
            time.sleep(0.1 * self._failed_loads)  # until the driver has noticed a lost rank too
            return None
        self._loads += 1
        if self._loads <= _FIRST_LOADS or self._loads % _RECORDED_EVERY == 0:
            self._requests.tell("weights_sent", None, sampler=self.number, iteration=iteration, **outcome)
        return iteration if not self._needs_a_trial or self._passes_its_trial(model) else None

    def _passes_its_trial(self, model: SampledModel) -> bool:
        """Compare a few of vLLM's log-probabilities with the ranks'. If they differ, `auto` turns to Transformers."""
        self._needs_a_trial = False
        prepared = self._requests.prepared
        length = min(_TRIAL_TOKENS, prepared.data.plan.phase(self._requests.iteration + 1).seq_len // 2)
        prompt = tuple(model.config.vocab_size * n // (2 * length + 1) for n in range(1, length + 1))
        (answers,) = self.generate([Job(prompt, length, frozenset(), temperature=1.0, seeds=(0, 1, 2, 3))])
        if self.is_shared:
            self.sleep()
        rows = read_rows(({"input_ids": [*prompt, *each.tokens]} for each in answers), prepared.data.codec, None).rows
        scores = rows.by_document(self._requests.ask_until(ScoreRequest(rows, 1.0, initial=False), self._ended))
        pairs = (zip(each.logprobs, theirs[length:], strict=True) for each, theirs in zip(answers, scores, strict=True))
        gap = statistics.fmean(abs(ours - theirs) for each in pairs for ours, theirs in each)
        if gap <= _LARGEST_GAP:
            return True
        problem = f"vLLM's log-probabilities differ from the ranks' by {gap:.2g} on average"
        if model.settings.engine == "vllm":
            self._warn(f"{problem}, so it may not compute this model as training does; try sampler.engine=transformers")
            return True
        self._warn(f"{problem}, so sampler {self.number} uses Transformers")
        self._start_the_engine(replace(model, settings=model.settings.model_copy(update={"engine": "transformers"})))
        return False

    def _warn(self, text: str) -> None:
        self._requests.tell("sampler_warning", f"warning: {text}", cause=text)

    def generate(self, jobs: Sequence[Job]) -> list[list[Answer]]:
        return self.call("generate", jobs)

    def sleep(self) -> None:
        self.call("sleep")

    def end(self) -> None:
        """End the actor, and free its devices. Any thread may call this, and more than once."""
        if not self._ended.is_set():
            self._ended.set()
            self.is_ready = False
            with contextlib.suppress(RayError):
                ray.kill(self._actor)
                self.place.release()
