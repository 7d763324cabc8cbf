"""What is known of a Transformers model, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from packtrain_models.architecture import (
    UNCHANGED,
    AttentionShape,
    AttentionWork,
    LogitRule,
    MemorySetting,
    TrainingNeeds,
)
from packtrain_models.parameters import ParameterTable, TensorSpec
from packtrain_models.placement import WHOLE, AxisPosition
from packtrain_models.routing import Router
from packtrain_models.stored.tensors import ExportedTensor, ReadableTensor, ReadRows, StoredTensor

if TYPE_CHECKING:
    from torch import Tensor

_VALUES_FOR_A_COLUMN = 8  # the values that unfused element-wise operators move for each output of a linear layer


class AttentionCall(NamedTuple):
    """One kind of call that the model was seen to make to Packtrain's attention."""

    head_dim: int  # of the queries or the values, whichever are wider
    cap: float | None
    has_sinks: bool


@dataclass(frozen=True)
class ForwardStrategy:
    """How a micro-batch goes through the model."""

    is_packed: bool = True  # in one pass with Packtrain's attention; otherwise a document at a time with the model's
    per_document_modules: tuple[str, ...] = ()  # in a packed pass, the classes that see one document at a time
    recurrent: tuple[str, ...] = ()  # the classes of the layers whose convolution and scan Packtrain replaces
    attention: frozenset[AttentionCall] = frozenset()
    logits: LogitRule = UNCHANGED
    scores: str | None = None  # what its routers are seen to return: "logits" or "probabilities"


@dataclass(frozen=True)
class TransformersBlock:
    """One block of a Transformers model, as the memory and speed estimates see it."""

    attention: tuple[AttentionWork, ...]
    names: tuple[str, ...]  # the names of the block's matrices
    columns: int  # the outputs of those matrices for one token

    def matrices(self) -> Sequence[Sequence[str]]:
        return [[name] for name in self.names]

    def elementwise_values(self, setting: MemorySetting) -> float:
        return _VALUES_FOR_A_COLUMN * self.columns

    def share_at(self, tensor: AxisPosition) -> Hashable:
        return None


@dataclass(frozen=True)
class TransformersModel:
    """The `Architecture` of a model whose layers are Transformers' own.

    `family.py` fills in what the model's structure shows, and `examination.py` what only running a small copy shows.
    """

    written: str
    layers: tuple[TransformersBlock, ...]
    embedding: str
    output: str
    table: ParameterTable
    projections: Mapping[str, bool]
    longest: int | None  # the most positions that it can be given
    fixed_vocabulary: str | None  # a tensor with a row for each token, beside the two tables that can grow
    not_drawable: tuple[str, ...]  # tensors whose values cannot be drawn from the seed
    routers: tuple[Router, ...] = ()
    strategy: ForwardStrategy = field(default_factory=ForwardStrategy)
    notes: tuple[str, ...] = ()
    constants: Mapping[str, float] = field(default_factory=dict)  # for the tensors that only the constructor fills
    load_code: Callable[[], object] | None = None  # registers the user's own model in this process
    mixes_tokens_in: str | None = None  # names whatever mixes tokens besides Packtrain's attention
    takes_tiles: bool = False
    takes_leaves = False
    short_length: int = 0  # a rotary embedding that depends on a document's length is in `mixes_tokens_in`

    @property
    def tensor_limits(self) -> Mapping[str, int]:
        return {}

    @property
    def logits(self) -> LogitRule:
        return self.strategy.logits

    @property
    def attention_shapes(self) -> set[AttentionShape]:
        works = {work for layer in self.layers for work in layer.attention} or {AttentionWork(1, 0, None, 1)}
        return {
            AttentionShape(work.heads, work.kv_heads, call.head_dim, work.window, call.cap, call.has_sinks)
            for work in works
            for call in self.strategy.attention
        }

    @property
    def recurrent_layers(self) -> Sequence[str]:
        return self.strategy.recurrent

    def tensors(self, vocab_size: int, is_tied: bool) -> dict[str, TensorSpec]:
        table = dict(self.table)
        for name in (self.embedding, self.embedding if is_tied else self.output):
            table[name] = replace(table[name], shape=(vocab_size, table[name].shape[1]))
        return table

    def with_transformers_experts(self) -> TransformersModel:
        """Return this model with experts that Transformers' code computes, and that every replica holds whole."""
        table = {
            name: replace(spec, placement=WHOLE) if spec.is_by_expert else spec for name, spec in self.table.items()
        }
        projections = {name: flag for name, flag in self.projections.items() if name not in table}
        return replace(self, routers=(), table=table, projections=projections)

    def _refusal_for_the_experts(self, use: TrainingNeeds) -> str | None:
        if not self.routers and any(0 < spec.used_share < 1 for spec in self.table.values()):
            key = "parallel.expert" if use.expert > 1 else "moe.balance" if use.balance != "none" else None
            return key and (
                f"{key} needs experts that Packtrain computes, through Transformers' interface for experts and on "
                f"packed documents, and this model's cannot be; remove {key}"
            )
        if use.balance == "bias" and not all(router.stored_bias for router in self.routers):
            return "moe.balance is bias, but this model's routers have no buffer for a bias; use global or sample"
        if use.balance in ("sample", "global") and self.routers and not self.strategy.scores:
            return (
                f"moe.balance is {use.balance}, which needs the routers' scores, and this model does not record them "
                "as router_logits; use none"
            )
        return None

    def refusal(self, use: TrainingNeeds) -> str | None:
        """Return an error message if this model cannot be trained as the recipe asks."""
        for axis, size in (("tensor", use.tensor), ("pipeline", use.pipeline)):
            if size > 1:
                return (
                    f"parallel.{axis} is {size}, but {axis} parallelism needs a native family, and this model's layers "
                    "are Transformers'; use parallel.zero=3 with more replicas, and memory.recompute=full"
                )
        if use.context > 1 and self.mixes_tokens_in:
            return (
                f"parallel.context is {use.context}, which needs all mixing of tokens to be in Packtrain's attention, "
                f"but this model also mixes them in {self.mixes_tokens_in}; remove it"
            )
        if refusal := self._refusal_for_the_experts(use):
            return refusal
        has_own_experts = not self.routers and any(0 < spec.used_share < 1 for spec in self.table.values())
        if use.lora_dropout and (has_own_experts or not self.strategy.is_packed):
            return (
                "lora.dropout needs to know which token each row of a linear layer's input belongs to, and this model "
                f"runs {'its own experts' if has_own_experts else 'one document at a time'}; set lora.dropout=0"
            )
        if self.longest and use.seq_len > self.longest:
            return f"data.seq_len is {use.seq_len}, but this model has {self.longest} positions; use that many or fewer"
        if use.adds_tokens and self.fixed_vocabulary:
            return (
                f"model.add_tokens would need new rows in {self.fixed_vocabulary}, which is not implemented; use some "
                "of the tokenizer's spare tokens, with model.reset_tokens"
            )
        if use.starts_from_the_seed and self.not_drawable:
            return (
                f"{self.not_drawable[0]} cannot be drawn from the seed, since the model's _init_weights does not "
                "fill it, or not in a way that a rank can do a part of; start from stored weights with model.source"
            )
        return None

    def in_memory(self, stored: Mapping[str, StoredTensor]) -> Mapping[str, ReadableTensor]:
        from packtrain_models.from_transformers.conversion import in_memory

        return in_memory(self.registered().written, stored)

    def on_disk(
        self, table: ParameterTable, read: ReadRows, like: Collection[str] | None
    ) -> Mapping[str, ExportedTensor]:
        from packtrain_models.from_transformers.conversion import on_disk

        return on_disk(self.registered().written, table, read, like)

    def initial_values(self, seed: int) -> Mapping[str, Tensor]:
        from packtrain_models.from_transformers.initial import custom_initial_values

        names = [name for name, spec in self.table.items() if spec.initial == "own"]
        names = [name for name in names if name not in self.not_drawable or self.table[name].buffer]
        return custom_initial_values(self.registered().written, names, self.constants, seed)

    def registered(self) -> TransformersModel:
        """Return this model, once Transformers knows its class in this process."""
        if self.load_code:
            self.load_code()
        return self
