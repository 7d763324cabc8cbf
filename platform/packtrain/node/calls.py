"""The calls that the driver passes to the ranks, and their answers. This module imports no torch."""

from __future__ import annotations

import os
import pickle
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from packtrain.data.steps.rows import StepRows
from packtrain.data.steps.settings import StepSettings
from packtrain_models.boxes import Slice

T = TypeVar("T")


@dataclass(frozen=True)
class Mismatched(Generic[T]):
    """A replica's micro-batches of prompts with other prompts' answers, from which KTO estimates the KL divergence."""

    batches: list[T]
    count: int  # of such answers, over all replicas


@dataclass(frozen=True)
class TrainOn:
    """A task to train one step. Its answer is the iteration's record."""

    micro_batches: list[StepRows]  # this replica's
    global_size: int
    largest: int  # the tokens in the largest micro-batch of any replica
    to_check: StepRows | None  # in an exact run, a micro-batch that all replicas get
    settings: StepSettings = field(default_factory=StepSettings)
    mismatched: Mismatched[StepRows] | None = None


@dataclass(frozen=True)
class ScoreRows:
    """A task to score rows. One rank of each replica answers with the log-probability of each trained token."""

    micro_batches: list[StepRows]
    temperature: float
    initial: bool


@dataclass(frozen=True)
class ReadWeights:
    """A task to read slices of the weights. Each rank answers with the `WeightValues` that it holds of them."""

    slices: tuple[Slice, ...]
    precision: str


class WeightValues(NamedTuple):
    slice: Slice
    precision: str
    content: np.ndarray  # of bytes, since NumPy has no bfloat16


@dataclass(frozen=True)
class OfferWeights:
    """A task to let samplers read the weights until these next change. Each rank answers with a `WeightOffer`."""

    frees_memory: bool = False  # whether a sampler needs the device memory that the rank has cached


class WeightOffer(NamedTuple):
    """Says where a rank serves its share of the weights, and which device it is on."""

    address: tuple[str, int]
    password: bytes
    node: str
    gpu: str | None  # as CUDA_VISIBLE_DEVICES names it


@dataclass(frozen=True)
class SaveCheckpoint:
    """A task to write a checkpoint of the last step. Each rank answers once its shard is written."""


PlainTask = ReadWeights | OfferWeights | SaveCheckpoint  # all ranks get these alike
RankTask = TrainOn | ScoreRows | PlainTask


@dataclass(frozen=True)
class RankCall:
    """A call as a rank gets it, which only points to the task in its supervisor's memory.

    Sending the task itself would block the supervisor if a rank had stopped.
    """

    number: int
    path: str

    def task(self) -> RankTask:
        with open(self.path, "rb") as file:
            return pickle.load(file)


class HeldTask:
    """A task in anonymous memory, where this node's ranks can read it for as long as this object lives."""

    def __init__(self, number: int, task: RankTask) -> None:
        descriptor = os.memfd_create("packtrain-task")
        self._file = open(descriptor, "wb")  # noqa: SIM115
        pickle.dump(task, self._file, pickle.HIGHEST_PROTOCOL)
        self._file.flush()
        self.call = RankCall(number, f"/proc/{os.getpid()}/fd/{descriptor}")

    def __del__(self) -> None:
        self._file.close()


@dataclass(frozen=True)
class RankAnswer:
    number: int  # the call's
    rank: int
    iteration: int  # after which its weights were as they are
    value: Any
