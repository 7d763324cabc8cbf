"""A sampler: the actor that holds a copy of the model, generates with it, and runs the reward function beside it."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray

from packtrain.cluster.agent import BundleFiles
from packtrain.errors import InputError
from packtrain.node.calls import WeightOffer
from packtrain.node.host import keep_freed_memory, usable_cores
from packtrain.plugins.graders import GraderCode
from packtrain.sampling.engine import SampledModel
from packtrain.sampling.grading import Grade, GraderPool
from packtrain.sampling.jobs import Answer, Job
from packtrain.sampling.weight_stream import WeightReader, WeightsUnavailable

if TYPE_CHECKING:
    from packtrain.sampling.sampler import ModelSampler

BESIDE = "beside"  # the concurrency group of the calls that do not wait for the engine


class SamplerActor(BundleFiles):
    def __init__(self, name: str, device: str, visible_gpus: str | None, most_threads: int) -> None:
        """`visible_gpus` names the ranks' GPUs that it shares, and is None where Ray has given it its own."""
        super().__init__()
        self._name = name
        self._device = device
        self._most_threads = most_threads
        self._sampler: ModelSampler | None = None
        self._graders: GraderPool | None = None
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # a thread that spins would take a core from the ranks
        if device == "cpu" or visible_gpus is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus or ""

    def __repr__(self) -> str:
        return f"Sampler({self._name})"

    @ray.method(concurrency_group=BESIDE)
    def ping(self) -> int:
        return os.getpid()

    def warm_up(self) -> None:
        """Do the slow imports, while the ranks are still starting."""
        import torch

        import packtrain.sampling.sampler
        import packtrain.sampling.transformers_engine  # noqa: F401

        torch.set_num_threads(min(self._most_threads, usable_cores()))
        if self._device == "cpu":
            keep_freed_memory()

    def start(self, model: SampledModel, inputs: Mapping[str, Path]) -> tuple[str, str | None]:
        """Build the engine. Return its name, and why it is not the one that `sampler.engine: auto` preferred."""
        from packtrain.sampling.sampler import ModelSampler, engine_for

        self._close_the_engine()
        self._model = model
        engine = engine_for(model, self._device)
        problem = None
        try:
            self._sampler = ModelSampler(model, inputs, engine, self._device)
        except RuntimeError as error:
            if engine != "vllm" or model.settings.engine != "auto":
                raise
            problem = str(error)
            self._sampler = ModelSampler(model, inputs, "transformers", self._device)
        return self._sampler.engine, problem

    def load(self, offers: Sequence[WeightOffer], iteration: int) -> dict[str, float] | str:
        """Read this iteration's weights from the ranks. Return the bytes and seconds of that, or why it failed."""
        started = time.monotonic()
        with WeightReader(offers, iteration, self._model.config.parameters, self._model.precision) as reader:
            try:
                self._started.load(reader.read)
            except WeightsUnavailable as error:
                return str(error)
        return {"bytes": reader.received, "seconds": time.monotonic() - started}

    def generate(self, jobs: Sequence[Job]) -> list[list[Answer]]:
        return self._started.generate(jobs)

    def sleep(self) -> None:
        self._started.sleep()

    @property
    def _started(self) -> ModelSampler:
        if self._sampler is None:
            raise InputError("the sampler has no engine")
        return self._sampler

    def _close_the_engine(self) -> None:
        if self._sampler:
            self._sampler.close()
        self._sampler = None

    @ray.method(concurrency_group=BESIDE)
    def grade(
        self, code: GraderCode, workers: int, timeout: float, answers: Sequence[tuple[Any, str]], stops_early: bool
    ) -> list[Grade]:
        self._graders = self._graders or GraderPool(code, workers, timeout)
        return self._graders.grade(answers, stops_early)
