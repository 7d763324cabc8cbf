"""Host memory that a GPU copies to and from while it computes.

torch's own pinned allocator rounds each block up to a power of two, which could double what offload takes of a node.
"""

from __future__ import annotations

import mmap

import torch
from torch import Tensor

_PINNED: list[Tensor] = []  # CUDA registers memory for the whole process, and it must not be freed meanwhile


def pin(memory: Tensor, purpose: str) -> Tensor:
    """Pin host memory until `unpin_all`. It must share no page with other pinned memory."""
    if status := int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)):
        raise MemoryError(
            f"CUDA error {status} while pinning {memory.nbytes / 2**30:.1f} GiB of host memory for {purpose}; "
            "give the node more memory, or raise its limit on locked memory"
        )
    _PINNED.append(memory)
    return memory


def unpin_all() -> None:
    """Unpin all that this process has pinned, so that it can be freed. The GPU must have finished its copies."""
    while _PINNED:
        if status := int(torch.cuda.cudart().cudaHostUnregister(_PINNED.pop().data_ptr())):
            raise RuntimeError(f"unpinning its host memory gave CUDA error {status}")


def offloaded(size: int, pinned: bool, purpose: str = "memory.offload") -> Tensor:
    """Return an uninitialised fp32 vector on the host, which is page-aligned and pinned if `pinned` is set."""
    if not pinned:
        return torch.empty(size, device="cpu")
    block = torch.empty(size + 2 * mmap.PAGESIZE // 4, device="cpu")
    start = -block.data_ptr() % mmap.PAGESIZE // 4
    return pin(block[start : start + size], purpose)
