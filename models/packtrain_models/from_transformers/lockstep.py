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
    """Arguments or results, of which the first tensor is the hidden states."""

    def __init__(self, values: Any) -> None:
        # Dictionaries stay the very objects, since blocks pass state on in them.
        self._leaves, self._structure = tree_flatten(values, is_leaf=lambda each: isinstance(each, dict))
        self._place = next(n for n, each in enumerate(self._leaves) if isinstance(each, Tensor))
        self.hidden: Tensor = self._leaves[self._place]
        self._shape = self.hidden.shape
        self._leaves[self._place] = None

    @staticmethod
    def join(each_document: Sequence[_Values]) -> Tensor:
        joined = torch.cat([each.hidden.flatten() for each in each_document])
        for each in each_document:
            del each.hidden
        return joined

    @staticmethod
    def split(joined: Tensor, each_document: Sequence[_Values]) -> list[Any]:
        parts = joined.split([each._shape.numel() for each in each_document])
        return [each._with(part.view(each._shape).clone()) for each, part in zip(each_document, parts, strict=True)]

    def _with(self, hidden: Tensor) -> Any:
        leaves = [*self._leaves[: self._place], hidden, *self._leaves[self._place + 1 :]]
        return tree_unflatten(leaves, self._structure)


def _stop_before(block: nn.Module, *arguments: Any, **options: Any) -> Any:
    scheduler = getcurrent().parent
    assert scheduler is not None
    return scheduler.switch((block, _Values((arguments, list(options.items()))))).pop()


def _for_all(forward: Callable[..., Any], joined: Tensor, calls: list[_Values], results: list[_Values]) -> Tensor:
    results += [_Values(forward(*arguments, **dict(options))) for arguments, options in _Values.split(joined, calls)]
    return _Values.join(results)


def _without_hooks(module: nn.Module, *arguments: Any, **options: Any) -> Any:
    return module.forward(*arguments, **options)


def _called_through(call: Callable[..., Any], kind: type) -> type:
    return type(kind.__name__, (kind,), {"__call__": call})


def prepare(blocks: Sequence[nn.Module], others: Sequence[nn.Module]) -> None:
    """`others` are the modules outside the blocks. They are called for each document, which no hook must see."""
    for block in dict.fromkeys(blocks):
        block.forward = functools.partial(_for_all, block.forward)
        block.__class__ = _called_through(_stop_before, type(block))
    for module in others:
        module.__class__ = _called_through(_without_hooks, type(module))


def in_lockstep(passes: Sequence[Callable[[], Tensor]]) -> list[Tensor]:
    coroutines = [greenlet(each) for each in passes]
    answers = [each.switch() for each in coroutines]
    while not all(each.dead for each in coroutines):
        if any(each.dead for each in coroutines) or len({block for block, _ in answers}) > 1:
            raise ModelError("its documents do not all pass through the same blocks")
        calls = [values for _, values in answers]
        results: list[_Values] = []
        joined = nn.Module.__call__(answers[0][0], _Values.join(calls), calls=calls, results=results)
        each_result = _Values.split(joined, results)
        del joined
        answers = [each.switch([each_result.pop(0)]) for each in coroutines]
    return answers
