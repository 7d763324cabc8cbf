"""What a rank's process does to torch, DeepSpeed and its device before its first generation, and after each."""

from __future__ import annotations

import gc
import importlib
import sys

import torch
from torch import nn

from packtrain.node.fork_server import TRAINER_MODULES
from packtrain.node.host import return_freed_memory
from packtrain.trainer.communication.disconnecting import break_collectives, leave_process_groups
from packtrain.trainer.engine.pinning import unpin_all
from packtrain_models.layers.model import ModelShard

_MOST_COLLECTIONS = 4
# Caches such as cuBLAS's workspaces stay on a GPU. More than this is a leak, which the next layout might not survive.
_MOST_BYTES_LEFT = 1 << 29


class ProcessState:
    """Prepares and clears the state that belongs to a rank's process, and not to one generation."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._on_gpu = self._device.type == "cuda"
        self._excepthook = sys.excepthook
        self._is_first_reset = True

    def warm_up(self) -> None:
        """Import the trainer, and on a GPU create the CUDA context."""
        if self._on_gpu:
            torch.cuda.set_device(self._device)
            torch.ones(1, device=self._device).item()
        for name in TRAINER_MODULES:
            importlib.import_module(name)
        gc.freeze()  # later collections then pass over the libraries' objects

    def disconnect(self, store_port: int) -> None:
        """End every wait for another rank. Any thread may call this."""
        break_collectives(self._on_gpu, store_port)

    def reset(self) -> None:
        """Free all that the last generation built. Raise a `RuntimeError` if the process is unfit for another."""
        leave_process_groups(self._on_gpu)
        sys.excepthook = self._excepthook  # torch wraps it once more for each world that it joins
        torch.set_grad_enabled(True)
        if self._on_gpu:
            torch.cuda.synchronize(self._device)  # a context that has had a fault raises it here
        if "deepspeed" in sys.modules:
            from packtrain.trainer.deepspeed.resetting import reset_deepspeed

            reset_deepspeed()
        # A backward pass that was cut short leaves its graph in autograd's queue, until the next one empties that.
        for device in {torch.device("cpu"), self._device}:
            torch.ones((), device=device, requires_grad=True).neg().backward()
        unpin_all()
        _free_models()
        if self._on_gpu:
            torch.cuda.empty_cache()  # NCCL allocates the new groups' buffers outside torch's allocator
            torch.cuda.reset_peak_memory_stats(self._device)
            if (left := torch.cuda.memory_allocated(self._device)) > _MOST_BYTES_LEFT:
                raise RuntimeError(f"{left / 2**30:.1f} GiB of its GPU's memory are still in use")
        if self._is_first_reset:  # the first generation has imported further libraries
            self._is_first_reset = False
            gc.freeze()
        return_freed_memory()


def _free_models() -> None:
    """Collect every model of this process, with its engine and its buffers."""
    for _ in range(_MOST_COLLECTIONS):  # an object that C++ held becomes garbage only once its holder is collected
        _remove_gradient_hooks()
        gc.collect()
        if not any(issubclass(type(each), ModelShard) for each in gc.get_objects()):
            return
    raise RuntimeError("something still refers to its model")


def _remove_gradient_hooks() -> None:
    """Break the cycles from a parameter through its hooks, which pass through C++ and so cannot be collected."""
    for model in [each for each in gc.get_objects() if issubclass(type(each), ModelShard)]:
        parameters: list[nn.Parameter] = list(model.parameters()) if "_modules" in vars(model) else []
        for parameter in parameters:
            for hooks in (parameter._backward_hooks, parameter._post_accumulate_grad_hooks):
                if hooks:
                    hooks.clear()
