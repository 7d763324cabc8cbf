"""Keeping the documents of a packed micro-batch apart in a module that knows nothing of them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from packtrain_models.batch import TokenBatch
from packtrain_models.from_transformers.architecture import AttentionCall
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.passes import TilePass


class Documents:
    """The micro-batch in hand. A model's modules share it, since not every model passes further arguments on."""

    current: TilePass

    def __init__(self, execution: Execution) -> None:
        self.execution = execution
        self.mixes_tokens = True  # without, attention is a function of each token alone, to see whether all else is
        self.attention_calls: set[AttentionCall] = set()  # each kind that has been made

    @property
    def batch(self) -> TokenBatch:
        return self.current.batch

    def one_at_a_time(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Each tensor of the shape [1, tokens, ...] is cut into documents, and the results are joined again."""
        of_all = self.current
        whole = of_all.batch
        if len(whole.lengths) == 1:
            return forward(*arguments, **options)
        leaves, structure = tree_flatten((arguments, options))
        pieces = [each.split(whole.lengths, 1) if _has_tokens(each, sum(whole.lengths)) else None for each in leaves]
        results = []
        try:
            for number, length in enumerate(whole.lengths):
                bounds = whole.bounds[number : number + 2] - whole.bounds[number]
                self.current = replace(of_all, batch=replace(whole, lengths=(length,), bounds=bounds))
                own = [leaf if cut is None else cut[number] for leaf, cut in zip(leaves, pieces, strict=True)]
                own_arguments, own_options = tree_unflatten(own, structure)
                results.append(forward(*own_arguments, **own_options))
        finally:
            self.current = of_all

        def joined(*parts: Any) -> Any:
            return torch.cat(parts, 1) if all(map(_has_tokens, parts, whole.lengths)) else parts[0]

        return tree_map(joined, *results)


def _has_tokens(value: Any, count: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == (1, count)
