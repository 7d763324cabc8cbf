"""Mixtral, Qwen2-MoE and Qwen3-MoE: LLaMA's blocks, some or all of which have experts in the place of their MLP."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from packtrain_models.config import ModelConfig
from packtrain_models.errors import ModelError
from packtrain_models.families.llama import llama_decoder, optional_windows
from packtrain_models.families.native import NativeFamily
from packtrain_models.families.settings import ConfigReader, flag
from packtrain_models.parts.decoder import Decoder
from packtrain_models.parts.experts import SparseMlp
from packtrain_models.parts.mlp import Mlp
from packtrain_models.routing import ROUTER_LOGITS_REFUSAL, Router
from packtrain_models.stored.experts import ExpertFiles

_COUNTS = ("num_experts", "num_local_experts")  # Transformers takes either for the other, except in Qwen2-MoE
_WIDTHS = ("moe_intermediate_size", "shared_expert_intermediate_size")


def _with_experts(
    settings: ConfigReader,
    dense: Decoder,
    layers: Collection[int],
    count: str,
    inner: int,
    normalises: bool,
    shared: int = 0,
) -> Decoder:
    """Replace the MLP of these layers with experts.

    `count` is the config key for the number of experts, and `shared` the inner size of any shared expert.
    """
    if flag(settings.raw, "output_router_logits"):
        raise ModelError(ROUTER_LOGITS_REFUSAL)
    experts = settings.positive(count, int)
    chosen = settings.positive("num_experts_per_tok", int)
    if chosen > experts:
        raise ModelError(f"num_experts_per_tok is {chosen} but {count} is {experts}; choose at most that many")
    if settings.raw.get("router_aux_loss_coef") is not None:  # for whoever trains the export; it is unused here
        settings.written["router_aux_loss_coef"] = settings.raw["router_aux_loss_coef"]
    blocks = list(dense.layers)
    for number in layers:
        mlp = blocks[number].mlp
        sparse = SparseMlp(
            mlp.name,
            mlp.hidden_size,
            Router(f"{mlp.name}.experts", number, experts, chosen),
            inner,
            normalises=normalises,
            shared=Mlp(f"{mlp.name}.shared_expert", mlp.hidden_size, shared) if shared else None,
            before=mlp.before,
        )
        blocks[number] = blocks[number]._replace(mlp=sparse)
    return replace(dense, layers=tuple(blocks))


def _mixtral(settings: ConfigReader) -> Decoder:
    sizes = settings.sizes()
    window = settings.written["sliding_window"] = settings.window()
    dense = llama_decoder(settings, sizes, [window] * sizes.layers)
    dense = replace(dense, expert_files=ExpertFiles("block_sparse_moe", gate="w1", up="w3", down="w2"))
    return _with_experts(settings, dense, range(sizes.layers), "num_local_experts", sizes.inner, normalises=True)


def _with_qwens_experts(settings: ConfigReader, dense: Decoder, shared: int = 0) -> Decoder:
    step = settings.positive("decoder_sparse_step", int, 1)
    left_dense = settings.raw.get("mlp_only_layers") or []
    if not isinstance(left_dense, list) or any(type(each) is not int for each in left_dense):
        raise ModelError(f"mlp_only_layers is {left_dense!r}; it must list the numbers of layers")
    settings.written["mlp_only_layers"] = left_dense
    layers = [number for number in range(step - 1, len(dense.layers), step) if number not in left_dense]
    inner = settings.positive("moe_intermediate_size", int)
    return _with_experts(settings, dense, layers, "num_experts", inner, settings.flag("norm_topk_prob"), shared)


def _qwen2_moe(settings: ConfigReader) -> Decoder:
    sizes = settings.sizes()
    if not flag(settings.raw, "use_sliding_window"):  # Transformers then writes a window of 0
        settings.raw = {**settings.raw, "sliding_window": None}
    first_full = settings.raw.get("max_window_layers")
    first_full = 28 if first_full is None else first_full
    windows = optional_windows(settings, [n % 2 == 0 and n < first_full for n in range(sizes.layers)])
    dense = llama_decoder(settings, sizes, windows, qkv_bias=settings.flag("qkv_bias"))
    return _with_qwens_experts(settings, dense, settings.positive("shared_expert_intermediate_size", int))


def _qwen3_moe(settings: ConfigReader) -> Decoder:
    sizes = settings.sizes()
    window = settings.written["sliding_window"] = settings.window() if settings.flag("use_sliding_window") else None
    bias = settings.flag("attention_bias")
    dense = llama_decoder(settings, sizes, [window] * sizes.layers, bias, bias, head_norms=True)
    return _with_qwens_experts(settings, dense)


class _SparseFamily(NativeFamily):
    """A native family with experts, whose number a config may state under either of two keys."""

    def _with_one_count(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        family_key = next(key for key in _COUNTS if key in self.defaults)
        return {family_key if key in _COUNTS else key: value for key, value in raw.items()}

    def read(self, raw: Mapping[str, Any]) -> ModelConfig:
        if len({str(raw[key]) for key in _COUNTS if key in raw}) > 1:
            raise ModelError(f"{' and '.join(_COUNTS)} differ, and are one setting; keep one")
        return super().read(self._with_one_count(raw))

    def overridden(self, raw: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
        return super().overridden(self._with_one_count(raw), self._with_one_count(changes))

    def shrunk(self, raw: Mapping[str, Any], layers: int) -> dict[str, Any]:
        """Return the config of a narrow copy that keeps all experts, and enough layers that one of them is sparse."""
        first_sparse = min((router.layer for router in self.read(raw).routers), default=0)
        small = super().shrunk(raw, max(layers, first_sparse + 1))
        return small | {key: min(raw[key], 61) for key in ("intermediate_size", *_WIDTHS) if key in raw}


_KEYS = (*_COUNTS, "num_experts_per_tok", "output_router_logits", "router_aux_loss_coef", "sliding_window")
_QWEN_KEYS = (
    *_KEYS, "moe_intermediate_size", "decoder_sparse_step", "mlp_only_layers", "norm_topk_prob", "use_sliding_window",
    "max_window_layers",
)  # fmt: skip
_MIXTRAL_DEFAULTS = {
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000000.0,
    "sliding_window": None,
}
_QWEN2_DEFAULTS = {
    "num_experts": 60,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1408,
    "shared_expert_intermediate_size": 5632,
    "num_key_value_heads": 16,
    "max_position_embeddings": 32768,
    "qkv_bias": True,
}
_QWEN3_DEFAULTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
}
_QWEN2_KEYS = (*_QWEN_KEYS, "shared_expert_intermediate_size", "qkv_bias", "layer_types")
FAMILIES = {
    family.model_type: family
    for family in (
        _SparseFamily(
            "mixtral", "MixtralForCausalLM", _mixtral, _KEYS, _MIXTRAL_DEFAULTS, {"router_jitter_noise": (0,)}
        ),
        _SparseFamily("qwen2_moe", "Qwen2MoeForCausalLM", _qwen2_moe, _QWEN2_KEYS, _QWEN2_DEFAULTS),
        _SparseFamily("qwen3_moe", "Qwen3MoeForCausalLM", _qwen3_moe, (*_QWEN_KEYS, "attention_bias"), _QWEN3_DEFAULTS),
    )
}
