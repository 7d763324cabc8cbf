"""The end of the last pipeline stage: the final norm and the output layer."""

from __future__ import annotations

import functools
from collections.abc import Callable

from torch import Tensor

from packtrain_models.batch import TokenBatch
from packtrain_models.config import ModelConfig
from packtrain_models.layers.elementwise import build_elementwise
from packtrain_models.layers.execution import Execution
from packtrain_models.layers.logits import HeadLeaf, OutputHead
from packtrain_models.layers.lora import AdaptedWeight, register_pair
from packtrain_models.layers.output import Outputs, ScoreOutputs
from packtrain_models.layers.tiles import split_by_tile
from packtrain_models.layers.vocabulary import VocabEmbedding, VocabLayer
from packtrain_models.parameters import lora_names
from packtrain_models.parts.elementwise import Elementwise


class OutputLayer(VocabLayer):
    """Holds the final norm and the output layer's weight, and calls the objective.

    It makes no logits itself. The objective asks the `Outputs` for what it needs of them.
    """

    def __init__(
        self,
        norm: Elementwise | None,
        config: ModelConfig,
        execution: Execution,
        embedding: VocabEmbedding | None,
        bias_name: str | None = None,
    ) -> None:
        super().__init__()
        self.execution = execution
        self._norm = build_elementwise(norm, self, config, execution) if norm else None
        biases = [leaf.register(self, "bias", config, bias_name) if bias_name else None for leaf in execution.leaves]
        is_tied = config.tie_word_embeddings
        self.hold_table(config, execution, config.output, tied=embedding if is_tied else None, mirror=is_tied)
        module = config.architecture.output.removesuffix(".weight")
        leaves = []
        for leaf, table, bias in zip(execution.leaves, self.tables, biases, strict=True):
            pairs = register_pair(self, "", config, leaf, module, lora_names(module))
            leaves.append(HeadLeaf(AdaptedWeight(table.weight, pairs), table.held_tokens, bias))
        self._head = OutputHead(leaves, config.architecture.logits, execution.tensor_group, execution.kernels)
        # An objective's own parameters belong to this module, so that ZeRO-3 has gathered them when the objective runs.
        self._added = {name: f"added_{number}" for number, name in enumerate(config.added_parameters)}
        for name, attribute in self._added.items():
            self.register_parameter(attribute, execution.parameter(config, name))

    def forward(self, x: Tensor, batch: TokenBatch, score: ScoreOutputs, scale: float) -> Tensor:
        context_group = self.execution.context_group
        added = {name: getattr(self, attribute) for name, attribute in self._added.items()}
        if (ranks := context_group.size) > 1:  # each rank computes the full gradient, and the ranks' are summed
            added = {name: values.detach() + (values - values.detach()) / ranks for name, values in added.items()}
        tiles = batch.tiles
        normed: list[tuple[TokenBatch, Callable[[], Tensor]]] = [
            (tile, functools.partial(self._normed, rows))
            for tile, rows in zip(tiles, split_by_tile(x, tiles), strict=True)
        ]
        if len(tiles) == 1:  # with several tiles, each is normalised when it is needed, and not kept
            only = self._normed(x)
            normed = [(tiles[0], lambda: only)]
        whole_batch = batch.share.whole if batch.share else None
        return score(
            Outputs(
                whole_batch.batch if whole_batch else batch,
                added,
                normed,
                self._head,
                scale,
                context_group,
                whole_batch,
            )
        )

    def _normed(self, x: Tensor) -> Tensor:
        self.execution.report_progress()
        return self._norm(x) if self._norm else x
