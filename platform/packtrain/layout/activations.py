"""The activations of a layer and of the loss, in bytes for each token of a micro-batch.

This follows `packtrain_models` tensor by tensor. `benchmarks.estimates` sets it beside traces of the real code.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from packtrain_models.config import ModelConfig
from packtrain_models.parameters import lora_names
from packtrain_models.sharding import HeadSplit, mlp_split
from packtrain_models.tiling import BAND, LONGEST_BANDED


@dataclass(frozen=True)
class Setting:
    """All that a rank's activations depend on, beside the model."""

    tp: int
    tensor_rank: int
    sequence: bool
    recompute: str
    width: int  # bytes in one number of the training precision
    fused: bool  # whether the element-wise kernels are compiled
    pairs: bool
    seq_len: int
    attention: str  # the kind of kernel: "flash", "general" for CUDA's memory-efficient one, or "cpu"


class LayerActivations(NamedTuple):
    kept: float  # from its forward pass to its backward pass
    forward: float  # the most that exists during the forward pass, with the layer's input
    backward: float  # the same in the backward pass, with what was kept and the output's gradient
    until_first_gradient: float  # as `backward`, until the gradient of its last matrix that trains is complete
    deferred: float  # the factors of its weights' gradients, while those wait
    backward_deferring: float  # as `backward`, while those factors pile up
    mask: float  # of a sliding window, in bytes; all layers and micro-batches share one


class _Projection(NamedTuple):
    trains: bool  # anything of it
    weight_trains: bool
    reads_input: bool  # in the backward pass
    lora_columns: int


def _projection(config: ModelConfig, layer: int, *modules: str) -> _Projection:
    def trains(name: str) -> bool:
        return name in config.parameters and config.parameters[name].trains

    names = [f"model.layers.{layer}.{module}" for module in modules]
    downs, ups = zip(*map(lora_names, names), strict=True)
    weight_trains = any(trains(f"{name}.weight") for name in names)
    reads_input = weight_trains or any(map(trains, downs))
    anything = reads_input or any(map(trains, ups)) or any(trains(f"{name}.bias") for name in names)
    columns = sum(config.parameters[name].shape[0] for name in downs if name in config.parameters)
    return _Projection(anything, weight_trains, reads_input, columns)


def norm_backward(residual: float, on: Setting) -> float:
    """An uncompiled norm works in fp32, with four temporaries."""
    return residual if on.fused else residual * 16 / on.width


def layer_activations(config: ModelConfig, layer: int, on: Setting) -> LayerActivations:
    width, head = on.width, on.width * config.head_dim
    heads = HeadSplit.of(config.num_attention_heads, config.num_key_value_heads, on.tp, on.tensor_rank)
    whole = width * config.hidden_size
    residual = whole / (on.tp if on.sequence else 1)
    gathered = whole if on.sequence else 0
    inner = width * len(mlp_split(config.intermediate_size, on.tp, on.tensor_rank))
    q = head * len(heads.queries)
    projected = q + 2 * head * len(heads.owned)
    kv = 2 * (q if on.attention == "general" else head * len(heads.attended))
    qkv = _projection(config, layer, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    out = _projection(config, layer, "self_attn.o_proj")
    gate_up = _projection(config, layer, "mlp.gate_proj", "mlp.up_proj")
    down = _projection(config, layer, "mlp.down_proj")

    def trains(name: str) -> bool:
        spec = config.parameters.get(f"model.layers.{layer}.{name}.weight")
        return bool(spec and spec.trains)

    def keeps_input(projection: _Projection) -> bool:
        """Otherwise it computes the input again from what came before, if it needs it at all."""
        return projection.weight_trains and on.recompute != "selective"

    # How far back the gradient flows: only operations that it reaches keep anything.
    to_first_norm = layer > config.first_trained_layer or trains("input_layernorm")
    to_attention = to_first_norm or qkv.trains or trains("self_attn.q_norm") or trains("self_attn.k_norm")
    to_second_norm = to_attention or out.trains or trains("post_attention_layernorm")
    to_swiglu = to_second_norm or gate_up.trains
    has_backward = to_swiglu or down.trains

    attention = residual * (to_first_norm or (qkv.reads_input and not keeps_input(qkv))) + residual * keeps_input(qkv)
    if to_attention:
        attention += 2 * q + kv + 4 * len(heads.queries) + width * (qkv.lora_columns + out.lora_columns)
        attention += projected * config.qk_norm  # the norms keep q and k as they were, and so the projection's v too
        attention += 2 * head * len(heads.attended) * bool(config.qk_norm and heads.lent)  # k's storage is then another
        # The output again: without a pair's shared beginning, or joined from the calls for documents of each length.
        attention += q * (out.reads_input and (on.pairs or on.attention != "flash"))
        if on.attention == "cpu" and width == 4 and on.seq_len <= LONGEST_BANDED:  # it keeps its probabilities
            attention += width * len(heads.queries) * (on.seq_len + BAND) / 2
    else:
        attention += q * out.reads_input
    before_mlp = attention + residual * (to_second_norm or (gate_up.reads_input and not keeps_input(gate_up)))
    before_mlp += residual * keeps_input(gate_up) + width * gate_up.lora_columns * to_swiglu
    gate_and_up = 2 * inner * (to_swiglu or (down.reads_input and not keeps_input(down)))
    saved = before_mlp + gate_and_up + inner * keeps_input(down) + width * down.lora_columns

    recomputes = on.recompute == "full"
    in_mlp = 3 * inner + whole + (residual if on.sequence else 0)
    forward = max(0 if recomputes else before_mlp, 2 * residual) + in_mlp
    forward = max(forward, 2 * residual + projected + 3 * q + kv + whole)

    deferred_down = (whole + inner) * down.weight_trains
    deferred_mlp = deferred_down + (whole + 2 * inner) * gate_up.weight_trains
    deferred = deferred_mlp + (whole + q) * out.weight_trains + (whole + projected) * qkv.weight_trains

    remade = inner * (down.reads_input and not keeps_input(down))
    in_down = max(saved + gathered + inner + remade, (before_mlp + in_mlp) * recomputes)

    def backward(defers: bool) -> float:
        after_down, after_mlp = (deferred_down, deferred_mlp) if defers else (0, 0)
        remade_norm = residual * (gate_up.reads_input and not keeps_input(gate_up))
        moments = [in_down]
        if to_swiglu:
            moments.append(before_mlp + gate_and_up + 3 * inner + after_down)
            moments.append(before_mlp + 2 * inner + remade_norm + 2 * gathered + residual + after_down)
        if to_second_norm:
            moments.append(attention + 2 * residual + norm_backward(residual, on) + after_mlp)
        if to_attention:
            moments.append(attention + gathered + 2 * q + kv + after_mlp)
        return residual + max(*moments, deferred + gathered + 2 * residual if defers else 0) if has_backward else 0

    window = config.windows[layer]
    is_masked = on.attention != "flash" and window is not None and window < on.seq_len // (2 if on.pairs else 1)
    mask = width * (on.seq_len // (2 if on.pairs else 1)) ** 2 * is_masked
    kept = (residual if recomputes else saved) * has_backward
    in_backward = backward(False)
    until_first_gradient = residual + in_down if down.weight_trains else in_backward
    return LayerActivations(kept, forward, in_backward, until_first_gradient, deferred, backward(True), mask)


def loss_activations(config: ModelConfig, on: Setting, tokens: int, rows: int, in_softmax: bool) -> float:
    """Bytes for a whole micro-batch, whose logits come `rows` tokens at a time."""
    hidden, whole = config.hidden_size, on.width * config.hidden_size
    residual = whole / (on.tp if on.sequence else 1)
    columns = -(-config.vocab_size // on.tp)
    # A chunk's logits, which only fused kernels leave in 16 bits, and its hidden states with their fp32 gradient.
    logit = on.width if on.fused or not in_softmax else 4 if on.attention == "cpu" or on.width == 4 else 4 + on.width
    chunk = min(tokens, rows) * (logit * columns + 4 * hidden + whole * (1 + (on.width < 4) + on.pairs))
    return chunk + tokens * (2 * residual + whole * (2 if on.sequence else 1))
