"""A model as it is trained: its family's architecture, and what a recipe changes in its table. Imports no torch."""

from __future__ import annotations

import functools
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from packtrain_models.architecture import Architecture, AttentionWork
from packtrain_models.errors import ModelError
from packtrain_models.parameters import ParameterTable, Shape, TensorSpec, is_adapter
from packtrain_models.placement import WHOLE, AxisPosition
from packtrain_models.quantization import Quantization
from packtrain_models.routing import Router
from packtrain_models.vision import Vision

IGNORE = -100  # the label of a token that has no target, as in Transformers


@dataclass(frozen=True)
class ModelConfig:
    """A model's architecture and sizes, with the changes that a recipe makes to its parameter table."""

    written: str  # the config.json as text, with every default written out; the architecture follows from it
    architecture: Architecture = field(compare=False)
    model_type: str
    vocab_size: int
    hidden_size: int
    max_position_embeddings: int
    initializer_range: float
    tie_word_embeddings: bool
    pad_token_id: int | None  # as in Transformers, looking this token up gives its embedding no gradient
    new_tokens: tuple[int, ...] = ()  # their rows start from the mean of the others
    kept_tokens: tuple[int, ...] = ()  # those among them that start from their own rows instead
    initial_vocab_size: int | None = None  # the vocabulary size of the initial weights, if tokens were added
    parameter_changes: tuple[tuple[str, TensorSpec], ...] = ()
    lora_scale: float = 1.0
    other_lora_scales: tuple[tuple[str, float], ...] = ()  # for the modules whose scale is not `lora_scale`
    lora_dropout: float = 0.0
    lora_is_rank_stabilized: bool = False  # it changes only how an adapter's config states the scales
    implementation: str = "native"  # or "transformers"
    balance: str = "none"  # as the recipe's `moe.balance`
    vision: Vision | None = None  # the tower before this text model, in a run on images

    def __hash__(self) -> int:
        """Hash only the number of parameter changes, since the estimates look a config up very often."""
        return hash((self.written, self.vocab_size, len(self.parameter_changes)))

    def to_hf(self) -> dict[str, Any]:
        """Return the content of the config.json that an export of this model gets."""
        return json.loads(self.written) | {"vocab_size": self.vocab_size}

    @property
    def num_hidden_layers(self) -> int:
        return len(self.architecture.layers)

    @functools.cached_property
    def tensor_limits(self) -> dict[str, int]:
        """The sizes that the tensor-parallel size must not exceed, by their config keys."""
        return {**self.architecture.tensor_limits, "vocab_size": self.vocab_size}

    @property
    def embedding(self) -> str:
        """The name of the tensor that holds the token embeddings."""
        return self.architecture.embedding

    @property
    def output(self) -> str:
        """The name of the tensor that the output layer multiplies by."""
        return self.embedding if self.tie_word_embeddings else self.architecture.output

    @property
    def vocabulary_tables(self) -> tuple[str, ...]:
        """The names of the embeddings and of the output layer's weight, or only one name if they are tied."""
        return tuple(dict.fromkeys((self.embedding, self.output)))

    @functools.cached_property
    def base_parameters(self) -> dict[str, TensorSpec]:
        """The tensors that Transformers' model of this config has, before any change by the recipe."""
        tower = self.vision.tensors() if self.vision else {}
        return tower | self.architecture.tensors(self.vocab_size, self.tie_word_embeddings)

    @functools.cached_property
    def parameters(self) -> ParameterTable:
        """The parameter table: the base model's tensors, with the recipe's changes applied."""
        return self.base_parameters | dict(self.parameter_changes)

    @functools.cached_property
    def added_parameters(self) -> list[str]:
        """The names of the tensors that an objective has added."""
        added = (name for name in self.parameters if name not in self.base_parameters)
        return [name for name in added if not is_adapter(name) and not self.parameters[name].buffer]

    @functools.cached_property
    def added_buffers(self) -> list[str]:
        """The names of the tensors in which the balancing of the experts keeps its state."""
        return [name for name, spec in self.parameters.items() if spec.buffer and name not in self.base_parameters]

    @property
    def routers(self) -> Sequence[Router]:
        return self.architecture.routers

    @functools.cached_property
    def quantization(self) -> Quantization | None:
        """The format of the matrices that are kept in fewer bits, if any are."""
        return next((spec.quantization for spec in self.parameters.values() if spec.quantization), None)

    def without_quantization(self) -> ModelConfig:
        quantized = ((name, spec) for name, spec in self.parameters.items() if spec.quantization)
        return self.with_changes({name: replace(spec, quantization=None) for name, spec in quantized})

    def with_new_tokens(self, ids: tuple[int, ...]) -> ModelConfig:
        """Add these tokens to the vocabulary. The embeddings grow, unless they have spare rows for them."""
        if not ids:
            return self
        size = max(self.vocab_size, max(ids) + 1)
        changes = tuple(
            (name, replace(spec, shape=(size, *spec.shape[1:])) if name in self.vocabulary_tables else spec)
            for name, spec in self.parameter_changes
        )
        return replace(
            self, vocab_size=size, new_tokens=ids, initial_vocab_size=self.vocab_size, parameter_changes=changes
        )

    def with_kept_tokens(self, ids: Sequence[int]) -> ModelConfig:
        """Let these tokens' rows train as new tokens' do, from the values that they have."""
        further = tuple(token for token in dict.fromkeys(ids) if token not in self.new_tokens)
        return replace(self, new_tokens=self.new_tokens + further, kept_tokens=self.kept_tokens + further)

    @functools.cached_property
    def _lora_scales(self) -> dict[str, float]:
        return dict(self.other_lora_scales)

    def scale_of(self, module: str) -> float:
        """Return the factor of this module's LoRA update."""
        return self._lora_scales.get(module, self.lora_scale)

    def initial_shape(self, name: str) -> Shape:
        """Return a tensor's shape in the initial weights, which have no rows for new tokens."""
        shape = self.parameters[name].shape
        if self.initial_vocab_size and name in self.vocabulary_tables:
            return self.initial_vocab_size, *shape[1:]
        return shape

    def with_changes(self, changes: ParameterTable) -> ModelConfig:
        """Return a config whose parameter table has these entries added or replaced."""
        return replace(self, parameter_changes=(*self.parameter_changes, *changes.items()))

    def with_parameters(self, changes: ParameterTable) -> ModelConfig:
        """Apply an objective's changes to the parameter table.

        An objective may add tensors, which the output layer then holds, and may freeze some of the model's.
        """
        for name, spec in changes.items():
            if name in self.parameters and spec not in (self.parameters[name], self.parameters[name].frozen()):
                raise ModelError(f"{name} is one of the model's own tensors, which can only be frozen")
            if name not in self.parameters and (spec.placement, spec.layer) != (WHOLE, "output"):
                raise ModelError(f"{name} is added to the model, so it must be whole and belong to the output layer")
        return self.with_changes(changes)

    @functools.cached_property
    def parameter_count(self) -> int:
        return sum(spec.size for name, spec in self.parameters.items() if name not in self.added_buffers)

    @functools.cached_property
    def layer_weights(self) -> list[int]:
        """The number of matrix elements in each layer that multiply one token, without any adapter's."""
        return [
            sum(self.base_parameters[name].used_size for names in layer.matrices() for name in names)
            for layer in self.architecture.layers
        ]

    def largest_layer(self, expert: int) -> int:
        """Return the most matrix elements that a replica holds of any one layer, at this expert-parallel size."""
        place = {"expert": AxisPosition(expert, 0)}
        return max(
            sum(self.parameters[name].elements_at(place) for names in layer.matrices() for name in names)
            for layer in self.architecture.layers
        )

    @functools.cached_property
    def first_trained_layer(self) -> int:
        """The lowest layer with a tensor that trains, where the backward pass ends.

        It is -1 for the embeddings, and the number of layers for the output layer.
        """
        ends = {"input": -1, "output": self.num_hidden_layers}
        places = (ends.get(str(spec.layer), spec.layer) for spec in self.parameters.values() if spec.trains)
        return int(min(places, default=self.num_hidden_layers))

    @functools.cached_property
    def layer_passes(self) -> list[tuple[int, int]]:
        """Each layer's multiplications for one token, forward and backward, and its passes through attention."""
        passes = [1 + (layer >= self.first_trained_layer) for layer in range(self.num_hidden_layers)]
        products = [0] * self.num_hidden_layers
        for spec in self.parameters.values():
            if isinstance(spec.layer, int) and len(spec.shape) > 1:
                products[spec.layer] += spec.used_size * (passes[spec.layer] + spec.trains)
        return [(count, 2 * directions - 1) for count, directions in zip(products, passes, strict=True)]

    @property
    def output_trains(self) -> bool:
        return self.parameters[self.output].trains

    @functools.cached_property
    def token_flops(self) -> int:
        """The FLOPs of the layers' matrix products for one token, forward and backward."""
        return 2 * sum(products for products, _ in self.layer_passes)

    @functools.cached_property
    def attention_passes(self) -> Counter[AttentionWork]:
        """How often a token passes through each kind of attention, over all layers."""
        passes = Counter[AttentionWork]()
        for (_, count), layer in zip(self.layer_passes, self.architecture.layers, strict=True):
            for work in layer.attention:
                passes[work] += count
        return passes

    @functools.cached_property
    def windows(self) -> set[int]:
        """The widths of the sliding windows that the model's attention uses."""
        return {work.window for work in self.attention_passes if work.window}

    def attention_flops(self, lengths: Sequence[int]) -> int:
        """Return the FLOPs of attention, forward and backward, for documents of these lengths."""
        kinds = self.attention_passes.items()
        return 2 * sum(passes * work.columns * sum(map(work.twice_the_pairs, lengths)) for work, passes in kinds)

    def flops(self, lengths: list[int], trained: int, shared: Sequence[int] = ()) -> int:
        """Return the model FLOPs, forward and backward, for documents of these lengths with `trained` trained tokens.

        `shared` has the lengths of the prefixes that some of the documents take from others, and do not compute.
        """
        output = 2 * (2 + self.output_trains) * self.vocab_size * self.hidden_size * trained
        attention = self.attention_flops(lengths) - (self.attention_flops(shared) if shared else 0)
        return self.token_flops * (sum(lengths) - sum(shared)) + attention + output

    @functools.cached_property
    def image_token_flops(self) -> int:
        """The FLOPs of the vision tower and the projector for one token of an image, which `flops` leaves out."""
        return self.vision.token_flops(self.parameters) if self.vision else 0

    @property
    def looks_ahead(self) -> bool:
        """Whether an image's tokens see its later ones, so that a sample cannot be cut into tiles or among ranks."""
        return self.vision is not None and self.vision.two_way_layers != "none"

    @property
    def notes(self) -> list[str]:
        """These lines for the run's log say where the model takes a slower path than usual, and why."""
        mixer = self.architecture.mixes_tokens_in
        apart = f"sequences that begin alike run apart, since the model also mixes tokens in {mixer}"
        return [*self.architecture.notes, *([apart] if mixer else [])]

    @property
    def prefix_limit(self) -> int | None:
        """This is None if the model cannot share prefixes, and otherwise its `Architecture.short_length`.

        A document that is longer than the limit shares only with others that are.
        """
        return None if self.architecture.mixes_tokens_in else self.architecture.short_length


def common_prefix_limit(configs: Sequence[ModelConfig]) -> int | None:
    """Return a `ModelConfig.prefix_limit` under which all of these models can share, or None if there is none."""
    limits = {config.prefix_limit for config in configs} - {0}
    return None if len(limits) > 1 else next(iter(limits), 0)
