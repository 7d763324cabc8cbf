"""What the rest of Packtrain needs to know of a model's structure, whatever its family. Imports no torch.

The parameter table, the FLOPs and the balance of the pipeline's stages are all derived from an `Architecture`.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Protocol

from packtrain_models.devices.fast_paths import FastPaths
from packtrain_models.devices.sizes import Device
from packtrain_models.parameters import ParameterTable, TensorSpec
from packtrain_models.placement import AxisPosition, Place
from packtrain_models.routing import Router
from packtrain_models.stored.tensors import ExportedTensor, ReadableTensor, ReadRows, StoredTensor

if TYPE_CHECKING:
    from torch import Tensor


class LogitRule(NamedTuple):
    """The logit of the output layer's product z is `scale * z`, or with a cap `cap * tanh(scale * z / cap)`."""

    scale: float = 1.0
    cap: float | None = None


UNCHANGED = LogitRule()


@dataclass(frozen=True)
class MemorySetting:
    """All that a rank's activations depend on, beside the model."""

    tensor: AxisPosition
    sequence: bool
    recompute: str
    width: int  # bytes in one number of the training precision
    fused: bool  # whether the element-wise kernels are compiled
    pairs: bool
    seq_len: int
    device: Device
    capability: int | None  # a GPU's; one that is not known is taken to have flash attention
    fast_paths: FastPaths  # all that the device can have in this precision
    expert: AxisPosition = field(default_factory=AxisPosition)
    context: int = 1
    tiles: int = 1  # in a micro-batch
    offloads: bool = False  # the layers' inputs
    top_classes: int = 0  # that a scorer gives each token: its likeliest ids, and the rest
    scores_first: bool = False  # the objective sees every token's score, and the backward pass makes the logits again

    @property
    def place(self) -> Place:
        return {"tensor": self.tensor, "expert": self.expert}

    @property
    def own_length(self) -> int:
        """A rank's tokens of a sample."""
        return -(-self.seq_len // self.context)

    def between_layers(self, hidden_size: int) -> float:
        """The bytes that a token's hidden state takes on each rank between two layers."""
        return self.width * hidden_size / (self.tensor.ranks if self.sequence else 1)

    def in_norm_backward(self, values: float) -> float:
        """The temporaries for an input of this many bytes. An uncompiled norm works in fp32, and has four."""
        return values if self.fused else values * 16 / self.width


class AttentionWork(NamedTuple):
    heads: int  # of the queries
    head_dim: int
    window: int | None  # how many positions a token sees; None is all
    kv_heads: int

    @property
    def columns(self) -> int:
        return self.heads * self.head_dim

    def twice_the_pairs(self, length: int) -> int:
        """Of queries and keys in a document: causal attention is half the square, less what a window hides."""
        return length**2 - max(length - (self.window or length), 0) ** 2


class AttentionShape(NamedTuple):
    """One kind of call to an attention kernel, as a fast path must be tried on it."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    cap: float | None = None
    has_sinks: bool = False


class TrainingNeeds(NamedTuple):
    """What a recipe asks of a model that not every one can do."""

    tensor: int = 1
    pipeline: int = 1
    seq_len: int = 1
    adds_tokens: bool = False
    starts_from_the_seed: bool = False
    expert: int = 1
    balance: str = "none"
    context: int = 1


class Layer(Protocol):
    """One of a model's repeated blocks, as the estimates see it."""

    @property
    def attention(self) -> Sequence[AttentionWork]: ...

    def matrices(self) -> Sequence[Sequence[str]]:
        """The names of its own matrices in their order of use. Those that form one parameter are listed together."""

    def elementwise_values(self, on: MemorySetting) -> float:
        """How many values its element-wise kernels read and write for each token, forward and backward."""

    def share_at(self, tensor: AxisPosition) -> Hashable:
        """Of the ranks of a tensor-parallel group that agree in this, the first needs the most memory."""


class Architecture(Protocol):
    """What a family has made of one config."""

    @property
    def layers(self) -> Sequence[Layer]: ...

    @property
    def embedding(self) -> str:
        """The name of the input embeddings' tensor."""

    @property
    def output(self) -> str:
        """The name of the output layer's tensor, which the table lacks if it is tied to the embeddings."""

    @property
    def tensor_limits(self) -> Mapping[str, int]:
        """By config key, the sizes that a tensor-parallel group must not outnumber."""

    @property
    def short_length(self) -> int:
        """The length past which the model treats all of a document otherwise, as long RoPE does; else 0."""

    @property
    def projections(self) -> Mapping[str, bool]:
        """The linear layers that LoRA can go on, and whether each one's weight is stored as [inputs, outputs].

        A projection of a layer's experts goes by the name of the tensor that stacks their matrices.
        """

    @property
    def routers(self) -> Sequence[Router]:
        """One for each sparse layer whose experts Packtrain computes."""

    @property
    def attention_shapes(self) -> set[AttentionShape]: ...

    @property
    def recurrent_layers(self) -> Sequence[str]:
        """The class names of the layers that can use flash-linear-attention's kernels."""

    @property
    def takes_tiles(self) -> bool:
        """Whether its blocks can compute a long sample a tile at a time."""

    @property
    def logits(self) -> LogitRule: ...

    @property
    def notes(self) -> Sequence[str]:
        """For the run's log: where it takes a slower way than usual, and why."""

    def tensors(self, vocab_size: int, is_tied: bool) -> dict[str, TensorSpec]:
        """Return the parameter table of the model with this vocabulary."""

    def refusal(self, use: TrainingNeeds) -> str | None:
        """Return why the model cannot be trained in this way and what to do instead, or None if it can."""

    def in_memory(self, stored: Mapping[str, StoredTensor]) -> Mapping[str, ReadableTensor]:
        """Return a folder's tensors under the names and in the shapes of the parameter table."""

    def on_disk(
        self, table: ParameterTable, read: ReadRows, like: Collection[str] | None
    ) -> Mapping[str, ExportedTensor]:
        """Return the tensors of an export. `like` has the names in a folder whose form is to be followed."""

    def initial_values(self, seed: int) -> Mapping[str, Tensor]:
        """Return the tensors whose `initial` is "own"."""
