"""Putting off the products that give the weights' gradients, which no other pipeline stage waits for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor


class WeightProduct(NamedTuple):
    """A matrix product that adds to one weight's gradient. It keeps its two factors alive until it has run."""

    weight: Tensor
    run: Callable[[], object]


class Deferral:
    """Takes the layers' weight-gradient products, and runs each at once unless it is collecting them for later."""

    def __init__(self) -> None:
        self._collected: list[WeightProduct] | None = None

    def add(self, weight: Tensor, run: Callable[[], object]) -> None:
        if self._collected is None:
            run()
        else:
            self._collected.append(WeightProduct(weight, run))

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        """Within this context, products are kept for `take` and are not run."""
        self._collected = []
        try:
            yield
        finally:
            self._collected = None

    def take(self) -> list[WeightProduct]:
        """Return the products that were collected since the last call, in the order in which they came."""
        assert self._collected is not None
        taken = self._collected
        self._collected = []
        return taken
