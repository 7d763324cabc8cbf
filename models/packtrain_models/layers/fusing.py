"""Compiling an element-wise kernel once, for any number of tokens."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from packtrain_models.devices.agreement import disagreement

# A kernel is compiled once for each width and layout that it meets: the norm for the hidden states, queries and keys.
_MOST_VARIANTS = 64
_TRIAL_ROWS = 67


class FusedKernel:
    """An element-wise function that torch.compile has fused, which falls back on the function as written.

    Dynamo compiles again whenever one of its guards fails, so the arguments are brought to one form first. The first
    dimension of every tensor argument counts tokens, except for those at the positions in `fixed`.

    The first call of each shape is checked against the function as written. If the compiled kernel raises or disagrees,
    `warn` is told why, and the function runs as written from then on.
    """

    def __init__(
        self, function: Callable[..., Any], fixed: Collection[int], warn: Callable[[str], None], backend: Any
    ) -> None:
        self._function = function
        self._fixed = fixed
        self._warn = warn
        self._checked: set[Hashable] = set()
        self._compiled: Callable[..., Any] | None = torch.compile(
            function, fullgraph=True, dynamic=False, backend=backend
        )
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_VARIANTS)

    def __call__(self, *arguments: Any) -> Any:
        # Dynamo treats a size of 1 as a case of its own, and one token is not worth compiling for.
        if self._compiled is None or len(arguments[0]) < 2:
            return self._function(*arguments)
        # Detached, a tensor looks the same in training, in validation and as a view.
        detached = [argument.detach() if isinstance(argument, Tensor) else argument for argument in arguments]
        shapes = tuple(
            (argument.shape[1:], argument.stride()[1:], argument.dtype)
            for argument in detached
            if isinstance(argument, Tensor)
        )
        try:
            return self._run_compiled(detached) if shapes in self._checked else self._run_and_check(detached, shapes)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._compiled = None
            self._warn((str(error).strip() or type(error).__name__).splitlines()[0][:300])
        return self._function(*arguments)

    def _counts_tokens(self, position: int, argument: Any) -> bool:
        return isinstance(argument, Tensor) and position not in self._fixed

    @torch.no_grad()
    def _run_compiled(self, arguments: Sequence[Any]) -> Any:
        assert self._compiled is not None
        for position, argument in enumerate(arguments):
            if self._counts_tokens(position, argument):
                torch._dynamo.maybe_mark_dynamic(argument, 0)
        return self._compiled(*arguments)

    @torch.no_grad()
    def _run_and_check(self, arguments: Sequence[Any], shapes: Hashable) -> Any:
        """Run the compiled kernel, and then compare it with the function as written on a few rows.

        The real call comes first, since the compiler tunes a kernel for the sizes that it first sees.
        """
        trial_arguments = [self._first_rows(arguments) for _ in range(2)]
        # A function whose name ends in an underscore overwrites its first argument, and returns nothing.
        is_in_place = self._function.__name__.endswith("_")
        original = arguments[0].to("cpu", copy=True) if is_in_place else None
        try:
            result = self._run_compiled(arguments)
            results = self._run_compiled(trial_arguments[0]), self._function(*trial_arguments[1])
            compiled, as_written = (
                (trial[:1] for trial in trial_arguments) if is_in_place else map(tree_leaves, results)
            )
            if problem := disagreement(compiled, as_written, arguments[0].dtype):
                raise ArithmeticError(problem)
        except Exception:
            if original is not None:
                arguments[0].copy_(original)
            raise
        self._checked.add(shapes)
        return result

    def _first_rows(self, arguments: Sequence[Any]) -> list[Any]:
        """Return copies of a few tokens' values, laid out as they are, so that they take the same compiled kernel."""

        def copied(x: Tensor) -> Tensor:
            rows = x[:_TRIAL_ROWS]
            return rows.new_empty_strided(rows.shape, rows.stride()).copy_(rows)

        return [
            copied(argument) if self._counts_tokens(n, argument) else argument for n, argument in enumerate(arguments)
        ]
