"""The flags of a Megatron script that make its model a mixture of experts."""

from __future__ import annotations

from packtrain.tools.convert.conversion import Conversion

WORKED_OUT = {
    **dict.fromkeys(("--num-experts", "--qk-layernorm"), "model.config.model_type"),
    "--moe-router-topk": "model.config.num_experts_per_tok",
    "--moe-ffn-hidden-size": "model.config.moe_intermediate_size",
    "--moe-router-pre-softmax": "model.config.norm_topk_prob",
    **dict.fromkeys(("--moe-router-load-balancing-type", "--moe-router-enable-expert-bias"), "moe.balance"),
    **dict.fromkeys(("--moe-aux-loss-coeff", "--moe-router-bias-update-rate"), "moe.balance_weight"),
}
_BALANCES = {"aux_loss": "sample", "seq_aux_loss": "sample", "global_aux_loss": "global", "none": "none"}


def convert_experts(it: Conversion) -> None:
    if "--num-experts" not in it:
        for flag in (flag for flag in WORKED_OUT if flag in it):
            it.unsupported(flag, "the script has no --num-experts, and the recipe's model is a LLaMA")
        return
    config = {"num_experts": it.number("--num-experts"), "num_experts_per_tok": it.number("--moe-router-topk", 2)}
    inner = it.number("--moe-ffn-hidden-size", it.keys["model.config.intermediate_size"])
    if "--qk-layernorm" in it:
        normalises = "--moe-router-pre-softmax" not in it
        config |= {"model_type": "qwen3_moe", "moe_intermediate_size": inner, "norm_topk_prob": normalises}
    else:
        config |= {"model_type": "mixtral", "intermediate_size": inner}
        if "--moe-router-pre-softmax" in it:
            it.unsupported(
                "--moe-router-pre-softmax", "the recipe's model is a Mixtral, whose chosen weights sum to one"
            )
    heads = it.keys.get("model.config.num_attention_heads")
    it.keys.setdefault("model.config.num_key_value_heads", heads)  # these families' defaults are not Megatron's
    it.keys.setdefault("model.config.rope_theta", 10000.0)
    it.keys |= {f"model.config.{key}": value for key, value in config.items()}
    _balance(it)


def _balance(it: Conversion) -> None:
    flag = "--moe-router-load-balancing-type"
    kind = str(it.get(flag, "aux_loss"))
    weight = it.number("--moe-aux-loss-coeff", 0)
    if "--moe-router-enable-expert-bias" in it:
        it.keys |= {"moe.balance": "bias", "moe.balance_weight": it.number("--moe-router-bias-update-rate", 1e-3)}
        if weight and kind != "none":
            it.unsupported("--moe-aux-loss-coeff", "a run has one way of balancing, and the bias was taken")
    elif kind not in _BALANCES:
        it.unsupported(flag, f"{kind} is not implemented; set moe.balance to sample, global or bias")
    elif weight and kind != "none":
        it.keys |= {"moe.balance": _BALANCES[kind], "moe.balance_weight": weight}
        if kind == "aux_loss" and it.number("--micro-batch-size", 1) > 1:
            it.unsupported(flag, "aux_loss balances each micro-batch, which depends on the layout; sample stands in")
