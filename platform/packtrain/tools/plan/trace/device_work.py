"""What each traced operator asks of the device: kernel launches, bytes of memory traffic, and FLOPs.

An operator counts as one launch, and as reading each of its inputs and writing each of its outputs once. That is a
lower bound: a library may launch several kernels for one operator, and a product reads its factors more than once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

# These read only those values of their first argument that they return.
_GATHERS = ("index_select", "index", "gather", "embedding")
# These change only as many values of their first argument as their last one has.
_SCATTERS = ("index_put_", "index_add_", "index_copy_", "scatter_", "scatter_add_")
# These do not read the values that their first argument had.
_OVERWRITES = ("copy_", "fill_", "zero_", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like")
_DENSE_PRODUCTS = ("mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_")
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "detach", "set_", "resize_", "_local_scalar_dense")


class DeviceWork(NamedTuple):
    launches: int = 0
    traffic_bytes: int = 0
    flops: int = 0  # of matrix products, without attention's


def distinct_bytes(tensors: Sequence[Tensor]) -> int:
    """Return the bytes of the tensors' values. A value that is broadcast along a dimension counts once."""
    return sum(
        each.element_size() * math.prod(size for size, step in zip(each.shape, each.stride(), strict=True) if step)
        for each in tensors
        if each.numel()
    )


def work_of(name: str, given: Mapping[str, Any], reads: Sequence[Tensor], writes: Sequence[Tensor]) -> DeviceWork:
    """Estimate what one operator asks of the device.

    `given` has the operator's arguments by name, and `reads` the tensors among them, in order.
    """
    if name.startswith(_NO_KERNEL):
        return DeviceWork()
    written = distinct_bytes(list({id(each): each for each in writes}.values()))
    inputs = [each for each in reads if each is not given.get("out") or each is given.get("self")]
    if name in _GATHERS:
        return DeviceWork(1, distinct_bytes(inputs[1:]) + 2 * written)
    if name in _SCATTERS:
        return DeviceWork(1, distinct_bytes(inputs[1:]) + 2 * distinct_bytes(inputs[-1:]))
    if name in _OVERWRITES or given.get("beta") == 0:
        inputs = inputs[1:]
    if name.endswith("grouped_product"):
        return _grouped_product_work(given, written)
    inputs = list({id(each): each for each in inputs}.values())
    return DeviceWork(1, distinct_bytes(inputs) + written, _flops(name, given, writes))


def _grouped_product_work(given: Mapping[str, Any], written: int) -> DeviceWork:
    """Estimate the work of Packtrain's grouped matrix product.

    A factor with an index is read once for each row that it gives, as a copy of those rows would be.
    """

    def values(name: str, index: str) -> int:
        return len(given[name] if given[index] is None else given[index]) * given[name].shape[1]

    if "matrices" in given:
        x, matrices = values("x", "index"), given["matrices"]
        return DeviceWork(1, x * matrices.element_size() + matrices.nbytes + written, 2 * x * matrices.shape[-1])
    a, b = values("a", "a_index"), values("b", "b_index")
    traffic = (a + b) * given["a"].element_size() + written * (1 if given["overwrite"] else 2)
    return DeviceWork(1, traffic, 2 * a * given["b"].shape[1])


def _flops(name: str, given: Mapping[str, Any], writes: Sequence[Tensor]) -> int:
    if name in _DENSE_PRODUCTS:
        return 2 * writes[0].numel() * given.get("mat2", given.get("batch2")).shape[-2]
    if name == "_grouped_mm":  # each row meets one expert's matrix
        return 2 * given["self"].numel() * given["mat2"].shape[-1]
    return 0
