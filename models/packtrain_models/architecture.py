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

    def logits_of(self, products: Tensor) -> Tensor:
        scaled = products * self.scale
        return self.cap * (scaled / self.cap).tanh() if self.cap else scaled


UNCHANGED = LogitRule()


@dataclass(frozen=True)
class MemorySetting:
    """Holds everything, other than the model, that the size of a rank's activations depends on."""

    tensor: AxisPosition
    sequence: bool  # whether sequence parallelism is on
    recompute: str
    width: int  # bytes in one number of the training precision
    fused: bool  # whether the element-wise kernels are compiled
    pairs: bool  # whether the objective may train on preference pairs
    seq_len: int
    device: Device
    capability: int | None  # the GPU's major compute capability; an unknown GPU is taken to have flash attention
    fast_paths: FastPaths  # every fast path that the device offers in this precision
    expert: AxisPosition = field(default_factory=AxisPosition)
    context: int = 1
    tiles: int = 1  # the number of tiles in a micro-batch
    offloads: bool = False  # whether the layers' inputs are offloaded to host memory
    top_classes: int = 0  # the log-probabilities that a scorer gives each token: its top k ids, and one for the rest
    scores_first: bool = False  # the objective sees every token's score, and the backward pass makes the logits again
    leaves: int | None = None  # in exact mode, the shares that the tensor-parallel group cuts each layer into

    @property
    def place(self) -> Place:
        return {"tensor": self.tensor, "expert": self.expert}

    @property
    def leaves_per_rank(self) -> int:
        return self.leaves // self.tensor.ranks if self.leaves else 1

    @property
    def local_length(self) -> int:
        """A rank computes this many of a sample's tokens, which context parallelism divides."""
        return -(-self.seq_len // self.context)

    def between_layers(self, hidden_size: int) -> float:
        """Return the bytes that a token's hidden state takes on each rank between two layers."""
        return self.width * hidden_size / (self.tensor.ranks if self.sequence else 1)

    def in_norm_backward(self, values: float) -> float:
        """Return the bytes of temporaries in a norm's backward pass, for an input of `values` bytes.

        An uncompiled norm works in fp32, and has four temporaries.
        """
        return values if self.fused else values * 16 / self.width


class AttentionWork(NamedTuple):
    """Holds the sizes of one attention layer, from which its FLOPs and its memory are estimated."""

    heads: int  # query heads
    head_dim: int
    window: int | None  # how many positions a token sees; None is all
    kv_heads: int

    @property
    def columns(self) -> int:
        return self.heads * self.head_dim

    def twice_the_pairs(self, length: int) -> int:
        """Return twice the number of query-key pairs in a document of this length.

        Causal attention computes half the square, less what a window hides.
        """
        return length**2 - max(length - (self.window or length), 0) ** 2


class AttentionShape(NamedTuple):
    """Describes one kind of call to an attention kernel. A fast path is tried on each kind before it is used."""

    heads: int
    kv_heads: int
    head_dim: int
    window: int | None
    cap: float | None = None
    has_sinks: bool = False


class TrainingNeeds(NamedTuple):
    """Lists the features that a recipe asks for and that some models do not support."""

    tensor: int = 1
    pipeline: int = 1
    seq_len: int = 1
    adds_tokens: bool = False
    starts_from_the_seed: bool = False
    expert: int = 1
    balance: str = "none"
    context: int = 1
    lora_dropout: bool = False


class Layer(Protocol):
    """Describes one of a model's repeated blocks to the estimates of memory and speed."""

    @property
    def attention(self) -> Sequence[AttentionWork]: ...

    def matrices(self) -> Sequence[Sequence[str]]:
        """Return the names of the matrices in order of use. Those that are fused into one parameter are grouped."""

    def elementwise_values(self, setting: MemorySetting) -> float:
        """Count the values that element-wise kernels read and write for each token, forward and backward."""

    def share_at(self, tensor: AxisPosition) -> Hashable:
        """Return a key for this tensor-parallel rank's share. Of ranks with equal keys, the first needs most memory."""


class Architecture(Protocol):
    """Describes a model's structure. A family creates one from a Hugging Face config."""

    @property
    def layers(self) -> Sequence[Layer]: ...

    @property
    def embedding(self) -> str:
        """This is the name of the input embeddings' tensor."""

    @property
    def output(self) -> str:
        """This is the name of the output layer's tensor, which the table lacks if it is tied to the embeddings."""

    @property
    def tensor_limits(self) -> Mapping[str, int]:
        """Maps config keys to the sizes that the tensor-parallel size must not exceed."""

    @property
    def short_length(self) -> int:
        """A document longer than this is computed differently throughout, as with LongRoPE. 0 means no such limit."""

    @property
    def mixes_tokens_in(self) -> str | None:
        """This names whatever mixes tokens besides Packtrain's attention, such as a recurrent layer."""

    @property
    def projections(self) -> Mapping[str, bool]:
        """Maps each linear layer that LoRA can adapt to whether its weight is stored as [inputs, outputs].

        A projection of a layer's experts goes by the name of the tensor that stacks their matrices.
        """

    @property
    def routers(self) -> Sequence[Router]:
        """There is one router for each sparse layer whose experts Packtrain computes."""

    @property
    def attention_shapes(self) -> set[AttentionShape]:
        """These are the distinct kinds of call that the model makes to an attention kernel."""

    @property
    def recurrent_layers(self) -> Sequence[str]:
        """These are the class names of the layers that can use flash-linear-attention's kernels."""

    @property
    def takes_tiles(self) -> bool:
        """This is true if the model's blocks can compute a long sample one tile at a time."""

    @property
    def takes_leaves(self) -> bool:
        """This is true if a rank can compute several ranks' shares of each block in turn, as exact mode may ask."""

    @property
    def logits(self) -> LogitRule:
        """This rule turns the output layer's product into logits."""

    @property
    def notes(self) -> Sequence[str]:
        """These lines for the run's log say where the model takes a slower path than usual, and why."""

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
