"""Running element-wise work, either as written or fused by torch.compile.

Each kernel is a plain function beside the layer that uses it. Backward passes are written out so that each keeps only
its input. Where a function has two forms, the uncompiled one writes into its result to save a copy, which the compiler
would not follow.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

from packtrain_models.layers.fusing import FusedKernel


class Kernel(NamedTuple):
    """An element-wise function that may be compiled.

    The first dimension of every tensor argument counts tokens, except for those at the positions in `fixed`.
    """

    function: Callable[..., Any]
    fixed: tuple[int, ...] = ()


class Kernels:
    """Runs each `Kernel` in the form that `fuse` makes of it, or as written if there is no `fuse`."""

    def __init__(self, fuse: Callable[[Kernel], Callable[..., Any]] | None = None) -> None:
        self.fused = fuse is not None
        self._fuse = fuse or (lambda kernel: kernel.function)
        self._made: dict[Kernel, Callable[..., Any]] = {}

    @classmethod
    def compiled(cls, warn: Callable[[str], None] = warnings.warn, backend: Any = "inductor") -> Kernels:
        """Return a runner that fuses kernels with torch.compile.

        A kernel that cannot be built, or that gives other values, tells `warn` why and runs as written.
        """
        return cls(lambda kernel: FusedKernel(kernel.function, kernel.fixed, warn, backend))

    def run(self, kernel: Kernel, *arguments: Any) -> Any:
        if kernel not in self._made:
            self._made[kernel] = self._fuse(kernel)
        return self._made[kernel](*arguments)
