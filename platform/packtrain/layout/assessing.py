"""Predicts the time and the memory of one candidate on given devices, for the search in `layout/choosing.py`."""

from __future__ import annotations

import functools
from dataclasses import replace

from packtrain.layout.choice import BatchShape, Candidate, TimeParts
from packtrain.layout.devices import Devices, auto_precision
from packtrain.layout.host_memory import host_memory
from packtrain.layout.memory import (
    BYTES_PER_VALUE,
    generous_bound,
    least_state_bytes,
    micro_size,
    most_deferred,
    rank_memory,
)
from packtrain.layout.ranks import Layout
from packtrain.layout.speed_model import THREAD_SCALING, Hardware, iteration_time
from packtrain.layout.teacher import teacher_layout
from packtrain.recipe.recipe import Recipe
from packtrain_models.config import ModelConfig
from packtrain_models.devices.sizes import DEVICES

_CACHED = 1 << 15  # candidates
_OF_THE_BOUND = 0.9  # the speed model counts some FLOPs differently from the config, and must not fall below the bound


class Assessor:
    """Assesses candidates for one phase of a recipe on one kind of device, and remembers the results."""

    def __init__(
        self, phase: Recipe, config: ModelConfig, teacher: ModelConfig | None, precision: str, capability: int | None
    ) -> None:
        self.phase = phase
        self.shape = BatchShape.of(phase)
        self._config = config
        self._teacher = teacher
        self._capability = capability
        self._device = "cpu" if capability is None else "cuda"
        self._precision = auto_precision(capability) if precision == "auto" else precision
        self._width = BYTES_PER_VALUE[self._precision]
        self._sample_flops = config.flops([self.shape.seq_len], self.shape.seq_len)
        cached = functools.lru_cache(_CACHED)
        self.tensor_bytes = cached(self._tensor_bytes)
        self.parts = cached(self._parts)
        self.hardware = cached(self._hardware)
        self._recipe = cached(self._concrete_recipe)
        self._state_bytes = cached(self._least_state_bytes)

    def _concrete_recipe(self, candidate: Candidate) -> Recipe:
        return self.phase.model_copy(update=candidate.sections(self.phase))

    def recipe(self, candidate: Candidate) -> Recipe:
        return self._recipe(candidate._replace(micro_size=1))

    def rows(self, layout: Layout) -> int:
        """Return the samples of the busiest replica."""
        return -(-self.shape.samples // layout.data)

    def _busy_share(self, layout: Layout) -> float:
        """Return 1, or less for a `Trainer`, whose steps have unknown sizes and are taken to divide evenly."""
        return 1.0 if self.phase.data.sources else self.shape.samples / (self.rows(layout) * layout.data)

    def micro_sizes(self, layout: Layout) -> list[int]:
        """Return the micro-batch sizes that are worth trying, in rising order. Each cuts the rows evenly."""
        rows = self.rows(layout)
        if (stated := self.phase.micro_size) != "auto":
            return [min(stated, self.shape.samples if self.phase.train.exact else rows)]
        useful = DEVICES[self._device].useful_tokens_when_sending * layout.context // self.shape.seq_len
        largest = max(min(useful, rows), 1)
        sizes = {largest, *(1 << power for power in range(largest.bit_length()))}
        return sorted({-(-rows // -(-rows // size)) for size in sizes})

    def usual_micro_size(self, layout: Layout, devices: Devices) -> int:
        """Return the micro-batch size of a recipe that states its layout."""
        memory = memory_of_a_rank(layout, devices) - self.teacher_bytes(Candidate.as_stated(self.phase, layout, 1))
        nodes = len(devices.filled(layout.tensor, layout.world_size))
        return micro_size(
            self.phase, self._config, layout, self._device, self._width, memory, nodes, capability=self._capability
        )

    def _hardware(self, devices: Devices, tensor: int, ranks: int) -> Hardware:
        used = devices.filled(tensor, ranks) or [ranks]
        if devices.gpu:
            return Hardware.of_gpus(devices.gpu, len(used), devices.per_node[0], self._precision, devices.network_gbps)
        flops = devices.core_flops * devices.threads**THREAD_SCALING
        per_node = -(-ranks // len(used))
        hardware = Hardware.of_cpus("", flops, len(used), per_node, 0, self._precision, devices.network_gbps)
        return replace(hardware, layer_overhead=hardware.layer_overhead * flops / devices.core_flops)

    def _parts(self, candidate: Candidate, on: Hardware, deferred: int) -> TimeParts:
        layout = candidate.layout
        time = iteration_time(self.recipe(candidate), self._config, layout, candidate.micro_size, on, deferred)
        share = self._busy_share(layout)
        return TimeParts(
            share * (time.compute + time.bubble) + time.optimizer,
            share * (time.tensor_communication + time.expert_communication + time.context_communication),
            time.data_communication + share * time.pipeline_communication,
        )

    def least_computing(self, layout: Layout, matmul_rate: float) -> float:
        """Return a quick lower bound on the computing part, whatever the settings."""
        passes = self.rows(layout) + (layout.pipeline - 1) / 4
        seconds = passes * self._sample_flops / (layout.replica_size * matmul_rate)
        return _OF_THE_BOUND * self._busy_share(layout) * seconds

    def _tensor_bytes(self, candidate: Candidate, deferred: int = 0) -> int:
        """Estimate the fullest rank's tensors. The first call imports torch."""
        settings = candidate.layout, candidate.micro_size, self._device, self._width, deferred
        return rank_memory(self.recipe(candidate), self._config, *settings, capability=self._capability).total

    def _least_state_bytes(self, candidate: Candidate) -> float:
        return least_state_bytes(self.recipe(candidate), self._config, candidate.layout, self._device, self._width)

    def least_bytes(self, candidate: Candidate) -> float:
        """Return a quick lower bound on `tensor_bytes`."""
        return self._state_bytes(Candidate(candidate.layout, candidate.zero, offload=candidate.offload))

    def most_bytes(self, candidate: Candidate) -> float:
        """Return a quick and generous upper bound on `tensor_bytes`."""
        return generous_bound(self.phase, self._config, candidate.layout, candidate.micro_size)

    def teacher_bytes(self, candidate: Candidate) -> int:
        """Return what a resident teacher takes from each rank."""
        if self._teacher is None:
            return 0
        device = self._device, self._width, self._capability
        return teacher_layout(self.recipe(candidate), self._teacher, candidate.layout, 1, *device, 0, True).needed_bytes

    def host_bytes(self, candidate: Candidate, devices: Devices) -> int:
        """Return the host memory that a GPU node needs for this candidate, or 0 if that offloads nothing."""
        if not (devices.gpu and (candidate.offload or candidate.offload_activations)):
            return 0
        layout = candidate.layout
        ranks = devices.filled(layout.tensor, layout.world_size)[0]
        recipe = self.recipe(candidate)
        return host_memory(recipe, self._config, layout, ranks, candidate.micro_size, self._width).required

    def deferred(self, candidate: Candidate, devices: Devices) -> int:
        """Return the pipeline schedule's `most_deferred`, as the ranks will be told it."""
        if candidate.layout.pipeline == 1:
            return 0
        memory = memory_of_a_rank(candidate.layout, devices) - self.teacher_bytes(candidate)
        settings = candidate.layout, candidate.micro_size, self._device, self._width, memory
        return most_deferred(self.recipe(candidate), self._config, *settings, capability=self._capability)


def memory_of_a_rank(layout: Layout, devices: Devices) -> int:
    """Return the bytes that each rank can have. CPU ranks also get the shares of their node's idle devices."""
    if devices.gpu:
        return devices.memory
    used = zip(devices.per_node, devices.filled(layout.tensor, layout.world_size), strict=False)
    return min((devices.memory * size // ranks for size, ranks in used), default=devices.memory)
