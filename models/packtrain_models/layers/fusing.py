"""Compiling an element-wise kernel once, for any number of tokens."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

# A kernel is compiled once for each width and layout that it meets: the norm for the hidden states, queries and keys.
_MOST_VARIANTS = 64


class FusedKernel:
    """Dynamo compiles again whenever one of its guards fails, so the arguments are brought to one form first.

    The first dimension of every tensor argument counts tokens, except for those at the positions in `fixed`. If the
    kernel cannot be compiled, `warn` is told why and the kernel runs as written from then on.
    """

    def __init__(
        self, function: Callable[..., Any], fixed: Collection[int], warn: Callable[[str], None], backend: Any
    ) -> None:
        self._function = function
        self._fixed = fixed
        self._warn = warn
        self._compiled: Callable[..., Any] | None = torch.compile(
            function, fullgraph=True, dynamic=False, backend=backend
        )
        torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, _MOST_VARIANTS)

    def __call__(self, *arguments: Any) -> Any:
        # Dynamo treats a size of 1 as a case of its own, and one token is not worth compiling for.
        if self._compiled is None or len(arguments[0]) < 2:
            return self._function(*arguments)
        # Detached, a tensor looks the same in training, in validation and as a view.
        plain = [each.detach() if isinstance(each, Tensor) else each for each in arguments]
        for position, each in enumerate(plain):
            if isinstance(each, Tensor) and position not in self._fixed:
                torch._dynamo.maybe_mark_dynamic(each, 0)
        try:
            with torch.no_grad():
                return self._compiled(*plain)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            self._compiled = None
            self._warn((str(error).strip() or type(error).__name__).splitlines()[0][:300])
            return self._function(*arguments)
