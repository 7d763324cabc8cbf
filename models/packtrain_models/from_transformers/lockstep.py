"""Running a model on each document by itself, but with all documents passing through a block together.

Each document's forward pass is a coroutine that stops before every block. So a block is called once for a micro-batch,
and ZeRO-3 gathers its weights once, however many documents each replica has.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from packtrain_models.errors import ModelError


class _Values:
    """One document's arguments to a block, or its results. The first tensor among them is the hidden states."""

    def __init__(self, values: Any) -> None:
        # Dictionaries stay the very objects, since blocks pass state on in them.
        self._leaves, self._structure = tree_flatten(values, is_leaf=lambda value: isinstance(value, dict))
        self._place = next(n for n, value in enumerate(self._leaves) if isinstance(value, Tensor))
        self.hidden: Tensor = self._leaves[self._place]
        self._shape = self.hidden.shape
        self._leaves[self._place] = None

    @staticmethod
    def join(documents: Sequence[_Values]) -> Tensor:
        """Take the hidden states out of all documents' values, and return them as one flat tensor."""
        joined = torch.cat([document.hidden.flatten() for document in documents])
        for document in documents:
            del document.hidden
        return joined

    @staticmethod
    def split(joined: Tensor, documents: Sequence[_Values]) -> list[Any]:
        """Put each document's part of `joined` back among its values, and return those."""
        parts = joined.split([document._shape.numel() for document in documents])
        return [
            document._with(part.view(document._shape).clone()) for document, part in zip(documents, parts, strict=True)
        ]

    def _with(self, hidden: Tensor) -> Any:
        leaves = [*self._leaves[: self._place], hidden, *self._leaves[self._place + 1 :]]
        return tree_unflatten(leaves, self._structure)


def _stop_before(block: nn.Module, *arguments: Any, **options: Any) -> Any:
    """Stand in for a call of `block`: hand the arguments to `in_lockstep`, and wait for the result."""
    scheduler = getcurrent().parent
    assert scheduler is not None
    return scheduler.switch((block, _Values((arguments, list(options.items()))))).pop()


def _for_all(forward: Callable[..., Any], joined: Tensor, calls: list[_Values], results: list[_Values]) -> Tensor:
    """Run a block's `forward` on each document's arguments in turn."""
    results += [_Values(forward(*arguments, **dict(options))) for arguments, options in _Values.split(joined, calls)]
    return _Values.join(results)


def _without_hooks(module: nn.Module, *arguments: Any, **options: Any) -> Any:
    return module.forward(*arguments, **options)


def _called_through(call: Callable[..., Any], kind: type) -> type:
    return type(kind.__name__, (kind,), {"__call__": call})


def prepare(blocks: Sequence[nn.Module], others: Sequence[nn.Module]) -> None:
    """Make the model's blocks stop for `in_lockstep`.

    `others` are the modules outside the blocks. They are called for each document, which no hook must see.
    """
    for block in dict.fromkeys(blocks):
        block.forward = functools.partial(_for_all, block.forward)
        block.__class__ = _called_through(_stop_before, type(block))
    for module in others:
        module.__class__ = _called_through(_without_hooks, type(module))


def in_lockstep(passes: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
    """Run these forward passes, one for each document, a block at a time, and return their results."""
    coroutines = [greenlet(forward) for forward in passes]
    answers = [coroutine.switch() for coroutine in coroutines]
    while not all(coroutine.dead for coroutine in coroutines):
        if any(coroutine.dead for coroutine in coroutines) or len({block for block, _ in answers}) > 1:
            raise ModelError("its documents do not all pass through the same blocks")
        calls = [values for _, values in answers]
        results: list[_Values] = []
        joined = nn.Module.__call__(answers[0][0], _Values.join(calls), calls=calls, results=results)
        results_by_document = _Values.split(joined, results)
        del joined
        answers = [coroutine.switch([results_by_document.pop(0)]) for coroutine in coroutines]
    return answers
