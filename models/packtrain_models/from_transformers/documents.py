"""Running a module that knows nothing of packing on each document of a packed micro-batch by itself."""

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
    """The micro-batch that the model is computing.

    The model's modules share this object, since not every model passes further arguments on to them.
    """

    _current: TilePass

    def __init__(self, execution: Execution) -> None:
        self.execution = execution
        # If False, attention becomes a function of each token alone, which shows whether anything else mixes tokens.
        self.mixes_tokens = True
        self.attention_calls: set[AttentionCall] = set()  # each kind of call that the model has made

    @property
    def current(self) -> TilePass:
        return self._current

    @current.setter
    def current(self, current: TilePass) -> None:
        self._current = current
        self.execution.token_keys.current = current.batch.dropout_keys

    @property
    def batch(self) -> TokenBatch:
        return self.current.batch

    def one_at_a_time(self, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call `forward` once for each document.

        Each argument of the shape [1, tokens, ...] is cut into documents, and the results are joined again.
        """
        packed_pass = self.current
        packed = packed_pass.batch
        if len(packed.lengths) == 1:
            return forward(*arguments, **options)
        leaves, structure = tree_flatten((arguments, options))
        pieces = [
            value.split(packed.lengths, 1) if _has_tokens(value, sum(packed.lengths)) else None for value in leaves
        ]
        results = []
        try:
            for number, length in enumerate(packed.lengths):
                bounds = packed.bounds[number : number + 2] - packed.bounds[number]
                keys = None if packed.dropout_keys is None else packed.dropout_keys.split(packed.lengths)[number]
                document = replace(packed, lengths=(length,), bounds=bounds, dropout_keys=keys)
                self.current = replace(packed_pass, batch=document)
                document_leaves = [
                    leaf if cut is None else cut[number] for leaf, cut in zip(leaves, pieces, strict=True)
                ]
                document_arguments, document_options = tree_unflatten(document_leaves, structure)
                results.append(forward(*document_arguments, **document_options))
        finally:
            self.current = packed_pass

        def joined(*parts: Any) -> Any:
            return torch.cat(parts, 1) if all(map(_has_tokens, parts, packed.lengths)) else parts[0]

        return tree_map(joined, *results)


def _has_tokens(value: Any, count: int) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == (1, count)
