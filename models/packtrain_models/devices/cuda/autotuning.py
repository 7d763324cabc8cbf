"""Making Triton kernels that tune themselves, as flash-linear-attention's do, choose alike on every rank."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any


def choose_without_timing() -> None:
    """Make each self-tuning kernel take the first of its configurations that can run on this GPU, from now on.

    A configuration decides the order of a kernel's sums. If timings chose it, two healthy replicas could give other
    bits for one micro-batch, and exact mode would blame a node for that.
    """
    if not importlib.util.find_spec("triton"):
        return
    from triton.runtime.autotuner import Autotuner

    def untimed(run: Callable[[], object], **_: Any) -> list[float]:
        run()  # Triton passes over a configuration that raises for lack of resources
        return [0.0]

    def without_the_cache(_: Any, key: Any, configurations: Any, choose: Callable[[], object]) -> bool:
        choose()  # the cache on disk has choices that earlier runs have timed
        return False

    Autotuner.do_bench = staticmethod(untimed)
    Autotuner.check_disk_cache = without_the_cache
