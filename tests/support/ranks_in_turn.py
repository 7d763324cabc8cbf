"""An exact run's tensor-parallel group on one device. Each rank is a thread, and only one computes at a time."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import torch

from packtrain_models.boxes import Box
from packtrain_models.files.weights import initial_weights, load_weights
from packtrain_models.layers.execution import sharding_of
from packtrain_models.layers.fixed_order import FixedOrderGroup
from packtrain_models.layers.gradient_buffers import set_main_grad
from packtrain_models.layers.transfers import start_all_gather
from packtrain_models.registry import build_model

GRID = 2.0**40


class _Meeting:
    """Where the ranks leave their tensors for each other. A rank computes only while it holds `turn`."""

    def __init__(self, size):
        self.turn, self.barrier, self._left = threading.Lock(), threading.Barrier(size), [None] * size

    def exchange(self, rank, tensor):
        self._left[rank] = tensor.clone()
        self.turn.release()
        try:
            self.barrier.wait()
            tensors = list(self._left)
            self.barrier.wait()
        finally:
            self.turn.acquire()
        return tensors


@dataclass(frozen=True)
class _GroupOfThreads(FixedOrderGroup):
    meeting: _Meeting | None = None

    def _start(self, collective, received, sent):
        tensors = self.meeting.exchange(self.rank, sent)
        is_a_gather = collective is start_all_gather  # the group's only other collective is an all-to-all
        received.copy_(torch.cat(tensors) if is_a_gather else torch.stack([each[self.rank] for each in tensors]))
        return lambda: None


def _new_term(terms, parameter):
    terms.append(torch.empty(parameter.shape, dtype=torch.float32, device=parameter.device))
    return terms[-1], True


def _rank(config, execution, batch):
    """Return one rank's loss, and its part of each parameter's gradient in fixed point."""
    meeting = execution.tensor_group.meeting
    # Without its own threads, autograd runs each rank's backward pass in that rank's thread.
    with meeting.turn, torch.autograd.set_multithreading_enabled(False):
        try:
            with batch.tokens.device:
                model = build_model(config, execution)
            load_weights(model, initial_weights(config, 0, None))
            terms = {parameter: [] for parameter in model.parameters() if parameter.requires_grad}
            for parameter, own in terms.items():
                set_main_grad(parameter, functools.partial(_new_term, own, parameter))
            (loss := model(batch)).backward()
        except BaseException:
            meeting.barrier.abort()
            raise
    for parameter, own in terms.items():
        own += [] if parameter.grad is None else [parameter.grad.float()]
    return loss.item(), {parameter: sum((term * GRID).long() for term in own) for parameter, own in terms.items()}


def loss_and_gradients(config, execution, batch, leaves, size, sequence=False):
    """Run one micro-batch at this tensor size. Return the loss, and each whole tensor's gradient in fixed point."""
    meeting = _Meeting(size)
    groups = (_GroupOfThreads(rank, size, sequence=sequence, leaves=leaves, meeting=meeting) for rank in range(size))
    with ThreadPoolExecutor(size) as threads:
        ranks = [threads.submit(_rank, config, replace(execution, tensor_group=group), batch) for group in groups]
    errors = [error for rank in ranks if (error := rank.exception())]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
    boxes = {name: Box.whole(spec.shape) for name, spec in config.parameters.items() if spec.trains}
    gradients = {name: torch.zeros(box.shape, dtype=torch.int64) for name, box in boxes.items()}
    for number, rank in enumerate(ranks):
        for parameter, gradient in rank.result()[1].items():
            sharding = sharding_of(parameter)
            if sharding.kind.counts_on(number) or "tensor" in sharding.summed_over:
                parts = gradient.cpu().flatten().split([box.size for _, box in sharding.slices])
                for (name, box), part in zip(sharding.slices, parts, strict=True):
                    gradients[name][box.within(boxes[name])] += part.view(box.shape)
    (loss,) = {rank.result()[0] for rank in ranks}
    return loss, gradients


def differences(config, execution, batch, leaves):
    """Return, for each size that divides `leaves`, the names of whatever has other bits than on one rank."""
    expected_loss, expected = loss_and_gradients(config, execution, batch, leaves, 1)
    assert any(gradient.any() for gradient in expected.values())
    found = {}
    for size in (size for size in range(2, leaves + 1) if leaves % size == 0):
        for sequence in (False, True):
            loss, gradients = loss_and_gradients(config, execution, batch, leaves, size, sequence)
            names = [name for name, gradient in gradients.items() if not gradient.equal(expected[name])]
            found[f"TP{size}{' with sequence' * sequence}"] = ["the loss"] * (loss != expected_loss) + names
    return found
