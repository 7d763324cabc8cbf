"""The settings of TRL's `GRPOConfig`. Axolotl has the same ones in its `trl` section."""

from __future__ import annotations

import re
from typing import Any

from packtrain.tools.convert.conversion import Conversion, Table

_WORKED_OUT = {
    "num_generations": "rollouts.group",
    "max_completion_length": "rollouts.max_tokens",
    "scale_rewards": "rollouts.scale_rewards",
    "reward_funcs": "rollouts.reward",
    "temperature": "objective.temperature",
    **dict.fromkeys(("epsilon", "epsilon_high"), "objective.clip"),
    **dict.fromkeys(("loss_type", "importance_sampling_level"), "objective.loss"),
    "max_prompt_length": "data.seq_len",
    "use_vllm": "sampler.engine",
    "vllm_mode": "sampler.shared",
    "vllm_tensor_parallel_size": "sampler.tensor",
}
_NO_EFFECT = """vllm_server_* vllm_gpu_memory_utilization vllm_device vllm_enable_* vllm_group_port vllm_max_model_len*
    log_completions* num_completions_to_print *log_unique_prompts ds3_gather_for_generation cache_implementation
    use_transformers_* use_liger_loss""".split()  # noqa: SIM905
# These change the rollouts or the loss unless they have the value given here.
_NEUTRAL: dict[str, Any] = {
    "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1, "num_iterations": 1, "top_entropy_quantile": 1,
    "entropy_coef": 0, "mask_truncated_completions": False, "use_adaptive_entropy": False, "sync_ref_model": False,
    "delta": None, "off_policy_mask_threshold": None, "rollout_func": None, "system_prompt": None,
}  # fmt: skip
OWN_NAMES = ("num_generations", "reward_funcs", "max_completion_length", "reward_model_name_or_path")
_PROMPT_TOKENS = 1024  # where the file sets no limit
_PLACEHOLDER = "rewards:reward"


def convert_rollouts(it: Conversion, prefix: str = "") -> None:
    """Add the keys of reinforcement learning, after the trainer's own are converted. `prefix` starts each name."""
    table = it.table
    worked_out = {**table.worked_out, **{prefix + name: key for name, key in _WORKED_OUT.items()}}
    no_effect = [*table.no_effect, *(prefix + each for each in _NO_EFFECT), "vllm.*"]
    it.table = Table(
        table.same, worked_out | {"vllm.tensor_parallel_size": "sampler.tensor"}, no_effect, table.on_by_default
    )
    keys = it.keys
    keys["objective.kind"] = "policy"
    keys["rollouts.group"] = it.number(f"{prefix}num_generations", 8)
    keys["rollouts.max_tokens"] = it.number(f"{prefix}max_completion_length", 512)
    scale = it.get(f"{prefix}scale_rewards", "group")
    keys["rollouts.scale_rewards"] = ("group" if scale else "none") if isinstance(scale, bool) else scale
    if f"{prefix}temperature" in it:
        keys["objective.temperature"] = it.number(f"{prefix}temperature")
    _reward(it, prefix)
    _loss(it, prefix)
    _batch(it, prefix)
    _sampler(it, prefix)
    for name, neutral in _NEUTRAL.items():
        if prefix + name in it and it.get(prefix + name) not in (neutral, *([-1] if name == "top_k" else [])):
            it.unconverted(prefix + name, "it changes the rollouts or the loss, and Packtrain has no such setting")
        elif prefix + name in it:
            it.note("no effect", prefix + name, "it is off")
    for name in [
        each
        for each in it.settings
        if each.startswith((f"{prefix}generation_kwargs.", f"{prefix}chat_template_kwargs."))
    ]:
        it.unconverted(name, "it changes the rollouts; a record can have chat_template_kwargs, and rollouts a stop")
    if keys.pop("data.validation", None):
        it.note("to do", "data.validation", "list held-out prompts in evaluation.tasks, with a score")


def _reward(it: Conversion, prefix: str) -> None:
    name = f"{prefix}reward_funcs"
    listed = it.get(name, [])
    listed = listed if isinstance(listed, list) else [listed]
    only = re.fullmatch(r"([\w.]+)\.(\w+)", str(listed[0])) if len(listed) == 1 else None
    it.keys["rollouts.reward"] = reward = f"{only[1]}:{only[2]}" if only else _PLACEHOLDER
    weights = it.get(f"{prefix}reward_weights")
    weights = weights if isinstance(weights, list) and len(weights) == len(listed) else [1] * len(listed)
    terms = " + ".join(
        f"{weight} x {each}" if weight != 1 else str(each) for weight, each in zip(weights, listed, strict=True)
    )
    text = f"write {reward} as a function of one record and one answer's text, which returns {terms or 'its reward'}"
    for each in (name, *(key for key in (f"{prefix}reward_weights", "reward_model_name_or_path") if key in it)):
        it.note("to do", each, text)


def _loss(it: Conversion, prefix: str) -> None:
    name = f"{prefix}loss_type"
    loss = str(it.get(name, "dapo"))
    low = it.number(f"{prefix}epsilon", 0.2)
    high = it.number(f"{prefix}epsilon_high", low)
    if it.get(level := f"{prefix}importance_sampling_level", "token") != "token":
        if loss != "grpo":
            it.unconverted(
                level, f"gspo averages each sequence's tokens first, as loss_type grpo does and {loss} does not"
            )
        loss = "gspo"
    elif loss == "bnpo":
        it.unsupported(name, "dapo stands in for it, which averages over the step's tokens and not a micro-batch's")
        loss = "dapo"
    elif loss not in ("dapo", "grpo", "dr_grpo", "cispo"):
        it.unconverted(name, f"{loss} is not built in; write it as an objective of your own")
        loss = "dapo"
    # For CISPO, TRL's epsilon_high is the largest ratio itself.
    it.keys |= {"objective.loss": loss, "objective.clip": [low, high - 1 if loss == "cispo" else high]}
    correction = f"{prefix}use_bias_correction_kl"
    if it.keys.get("objective.beta") and it.get(correction, True):
        it.unsupported(correction, "the KL penalty is not multiplied by the ratio, so its gradient differs from TRL's")


def _batch(it: Conversion, prefix: str) -> None:
    """Count the batch in prompts, where TRL counts answers, and make room for a prompt with its answer."""
    keys = it.keys
    answers = keys["batch.global_size"]
    keys["batch.global_size"] = max(answers // (keys["rollouts.group"] or 1), 1)
    it.notes[:] = [note for note in it.notes if note.setting not in ("packing", "sample_packing")]
    steps = it.number("gradient_accumulation_steps", 1)
    for name, usual in ((f"{prefix}generation_batch_size", answers), (f"{prefix}steps_per_generation", steps)):
        if name in it and it.number(name) != usual:
            it.unsupported(name, "each step samples its own batch; sampler.max_staleness lets the samplers run ahead")
        elif name in it:
            it.note("no effect", name, "it is the batch of one step")
    prompt = it.number(f"{prefix}max_prompt_length") or it.number("sequence_len") or _PROMPT_TOKENS
    keys |= {"data.seq_len": prompt + keys["rollouts.max_tokens"], "data.overlong": "error"}


def _sampler(it: Conversion, prefix: str) -> None:
    """Convert where the answers are generated. TRL samples with the newest weights, by default on the training GPUs."""
    uses_vllm = bool(it.get(f"{prefix}use_vllm"))
    usual_mode = "server" if prefix else "colocate"
    it.keys |= {"sampler.engine": "vllm" if uses_vllm else "auto", "sampler.max_staleness": 0}
    it.keys["sampler.shared"] = not uses_vllm or it.get(f"{prefix}vllm_mode", usual_mode) == "colocate"
    if uses_vllm and (
        size := it.number("vllm.tensor_parallel_size") or it.number(f"{prefix}vllm_tensor_parallel_size")
    ):
        it.keys["sampler.tensor"] = size
