"""The settings that Axolotl, LLaMA-Factory and TRL hand on to Transformers' trainer and to PEFT."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

from packtrain.tools.convert.conversion import Conversion

SAME = {
    "learning_rate": "optim.lr",
    "weight_decay": "optim.weight_decay",
    "max_grad_norm": "optim.clip",
    "adam_epsilon": "optim.eps",
    "lora_alpha": "lora.alpha",
    "lora_dropout": "lora.dropout",
    "output_dir": "run.dir",
    "save_total_limit": "checkpoint.keep",
    "seed": "seed",
}
WORKED_OUT = {
    "gradient_accumulation_steps": "batch.global_size",
    "max_steps": "train.iterations",
    **dict.fromkeys(("warmup_steps", "warmup_ratio"), "optim.warmup"),
    **dict.fromkeys(("lr_scheduler_kwargs.min_lr_rate", "lr_scheduler_kwargs.min_lr"), "optim.min_lr_ratio"),
    **dict.fromkeys(("adam_beta1", "adam_beta2"), "optim.betas"),
    **dict.fromkeys(("bf16", "fp16"), "train.precision"),
    "gradient_checkpointing": "memory.recompute",
    **dict.fromkeys(("save_steps", "save_strategy"), "checkpoint.every"),
    **dict.fromkeys(("eval_steps", "eval_strategy", "evaluation_strategy"), "train.validate_every"),
    "deepspeed": "parallel.zero",
}
NO_EFFECT = """
    logging_* log_level *_num_workers gradient_checkpointing_kwargs.* ddp_* tf32 flash_att*
    attn_implementation per_device_eval_batch_size run_name report_to overwrite_* do_train remove_unused_columns
    use_liger_kernel save_only_model save_safetensors low_cpu_mem_usage torch_compile* swanlab_* use_swanlab
""".split()  # noqa: SIM905
_SCHEDULES = {
    **dict.fromkeys(("cosine", "cosine_with_min_lr"), "cosine"),
    **dict.fromkeys(("constant", "constant_with_warmup"), "constant"),
    "linear": "linear",
}
_ADAMW_IN_FP32 = re.compile(r"adamw_(torch(_fused)?|hf|apex_fused)|paged_adamw_32bit")
# A multimodal model's text layers are model.layers here, so a target must match them without this part of the name too.
_TEXT_MODEL = re.compile(r"model\\?\.language_model\\?\.|language_model\\?\.model\\?\.")
# The names that Packtrain recognises for the parts of a message and for its speakers.
_USUAL_NAMES = {
    "role": ("role", "from"),
    "content": ("content", "value"),
    "thinking": ("reasoning_content", "reasoning", "thinking", "thought"),
    "system": ("system",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt"),
    "function": ("function_call", "tool_call"),
    **dict.fromkeys(("tool", "observation"), ("tool", "observation", "tool_response")),
}


class Dialect(NamedTuple):
    """A tool's words for some settings, and its defaults. Those given here are Transformers' own."""

    micro: tuple[str, int] = "per_device_train_batch_size", 8
    epochs: tuple[str, int] = "num_train_epochs", 3
    schedule: tuple[str, str] = "lr_scheduler_type", "linear"
    optimiser: str = "optim"
    lr: float = 5e-5


def convert_trainer(it: Conversion, dialect: Dialect, devices: int | None, replicas: int, packs: bool) -> None:
    it.keys |= {"seed": 42, "optim.lr": dialect.lr, "optim.weight_decay": 0, "optim.first_step": 0}
    it.take_the_same()
    if "trust_remote_code" in it:
        text = "a model's own code is not run; if Transformers lacks the model, name a module with it in model.code"
        it.note("no effect", "trust_remote_code", text)
    keys = it.keys
    steps = 0 if str(it.get("max_steps", 0)).startswith("-") else it.number("max_steps", 0)
    keys |= {"train.iterations": steps} if steps else {"train.epochs": it.number(*dialect.epochs)}
    keys["optim.betas"] = [it.number("adam_beta1", 0.9), it.number("adam_beta2", 0.999)]
    _schedule(it, dialect)
    if it.get(dialect.optimiser) == "muon":
        it.muon(dialect.optimiser)
    elif dialect.optimiser in it:
        is_adam = _ADAMW_IN_FP32.fullmatch(str(it.get(dialect.optimiser)))
        text = "the optimiser is AdamW in fp32" + "; optim.kind takes muon or a class of your own" * (not is_adam)
        it.note("no effect" if is_adam else "unsupported", dialect.optimiser, text)
    keys["parallel.data"] = replicas
    keys["batch.global_size"] = it.number(*dialect.micro) * it.number("gradient_accumulation_steps", 1) * replicas
    if not devices:
        it.note("to do", dialect.micro[0], "the global batch is that of one GPU; give --devices for more")
    if not packs:
        name = "sample_packing" if "sample_packing" in it.table.keys else "packing"
        it.unsupported(name, "records are always packed, so a batch holds more of them; lower batch.global_size")
    if it.get("bf16") is True or it.get("fp16") is True:
        keys["train.precision"] = "bf16" if it.get("bf16") is True else "fp16"
    if "gradient_checkpointing" in it:
        keys["memory.recompute"] = "full" if it.get("gradient_checkpointing") else "none"
    _interval(it, "checkpoint.every", "save_steps", "save_strategy")
    _interval(
        it, "train.validate_every", "eval_steps", "eval_strategy" if "eval_strategy" in it else "evaluation_strategy"
    )
    if it.get("resume_from_checkpoint"):
        text = "its optimiser state and its place in the data do not carry over; name its weights as model.source"
        it.unconverted("resume_from_checkpoint", text)


def _schedule(it: Conversion, dialect: Dialect) -> None:
    keys = it.keys
    style = str(it.get(*dialect.schedule))
    keys |= {"optim.schedule": _SCHEDULES.get(style, "cosine"), "optim.min_lr_ratio": 0}
    if style not in _SCHEDULES:
        it.unsupported(dialect.schedule[0], "cosine stands in for it")
    for name, unit in (("lr_scheduler_kwargs.min_lr_rate", 1), ("lr_scheduler_kwargs.min_lr", keys["optim.lr"])):
        if name in it and style == "cosine_with_min_lr" and unit:
            keys["optim.min_lr_ratio"] = it.number(name) / unit
        elif name in it:
            it.unsupported(name, f"it does not go with the schedule {style}")
    warmup = it.number("warmup_steps", 0) or it.number("warmup_ratio", 0)  # below 1, either is a share of the run
    keys["optim.warmup"] = 0 if style == "constant" else _iterations(it, warmup) or warmup
    for name in ("warmup_steps", "warmup_ratio"):
        if name in it and style == "constant":
            it.note("no effect", name, "Transformers' constant schedule has no warm-up")
        elif name in it and it.number(name) != warmup:
            it.note("no effect", name, "the other setting of the warm-up counts")


def _iterations(it: Conversion, value: float) -> int | None:
    """Turn a count into iterations, or return None if that needs the run's length and it is not known yet.

    Transformers takes a value below 1 as a share of the run.
    """
    steps = it.keys.get("train.iterations")
    return int(value) if value >= 1 else math.ceil(value * steps) if steps else None


def every_share(it: Conversion, key: str, name: str, share: float) -> None:
    it.keys[key] = _iterations(it, share) or share


def _interval(it: Conversion, key: str, steps: str, strategy: str) -> None:
    if (how := str(it.get(strategy, "steps")).lower()) in ("no", "false") and key == "checkpoint.every":
        it.keys[key] = 0
    elif how == "steps" and it.number(steps):
        every_share(it, key, steps, it.number(steps))
    elif how == "epoch":
        it.keys[key] = "epoch"
    elif how not in ("steps", "no", "false"):
        it.note("to do", strategy, f"set {key}, which takes iterations, a share of the run or epoch")


def held_out(it: Conversion, name: str) -> None:
    if 0 < (value := it.number(name, 0)) < 1:
        it.keys["data.validation"] = value
    elif value:
        it.note("to do", name, "set data.validation, which takes a share and not a count")


def lora(it: Conversion, targets: Any, rank_stabilized: str) -> None:
    """Convert the LoRA settings. `targets` may have any form that PEFT takes."""
    it.keys["lora.targets"] = _targets(targets)
    if it.get(rank_stabilized):
        it.keys["lora.rank_stabilized"] = True


def settle_lora(it: Conversion) -> None:
    """Remove the LoRA keys that the run does not use. Call it after the method, which may turn dropout off."""
    keys = it.keys
    if not keys.keys() & {"lora.targets", "lora.source"}:
        for key in ("lora.rank", "lora.alpha", "lora.dropout"):
            keys.pop(key, None)
    if keys.get("lora.dropout") and "lm_head" in keys.get("lora.targets", ()):
        del keys["lora.dropout"]
        it.unsupported("lora_dropout", "it is left out, since LoRA on lm_head cannot have it; or remove that target")


def _targets(targets: Any) -> list[str] | str:
    if targets in ("all", "all-linear", ["all"], ["all-linear"]):
        return "all"
    listed = targets if isinstance(targets, list) else [targets]
    return list(dict.fromkeys(_TEXT_MODEL.sub("model.(language_model.)?", str(each)) for each in listed))


def four_bits(it: Conversion, name: str, kind: tuple[str, str] | None = None) -> None:
    """Convert a request for a quantised base model.

    `name` is the setting that asks for it, and `kind` the one that names its type, with its default.
    """
    if "lora.targets" not in it.keys:
        it.unsupported(name, "four bits are for frozen weights, and without LoRA all weights train")
        return
    it.keys["model.quantize"] = "nf4"
    if kind and it.get(*kind) != "nf4":
        it.unsupported(kind[0], "nf4 stands in for it")


def double_quantization(it: Conversion, name: str) -> None:
    """Note the setting `name`, which is on by default, and with which that tool also quantises the blocks' scales."""
    if "model.quantize" in it.keys and it.get(name, True):
        it.unsupported(name, "the scales of the four-bit blocks are not quantised, so the weights are a little closer")


def from_an_adapter(it: Conversion, name: str) -> None:
    """Start LoRA from the adapter in the setting `name`, which brings its own rank, scale, dropout and targets."""
    for key in ("lora.rank", "lora.alpha", "lora.rank_stabilized", "lora.dropout", "lora.targets"):
        it.keys.pop(key, None)
    it.keys["lora.source"] = str(it.get(name))


def is_usual_name(part: Any, name: Any) -> bool:
    """Return whether Packtrain recognises this name for a part of a message, or for a speaker, without being told."""
    return name in _USUAL_NAMES.get(part, ())


def template(it: Conversion, name: str) -> None:
    if it.get(name) == "chatml" or "{" in str(it.get(name)):
        it.keys["data.chat_template"] = it.get(name)
    elif it.get(name, "tokenizer_default") not in ("tokenizer_default", "jinja"):
        text = f"the model's own template is used; if that is not {it.get(name)}, set data.chat_template"
        it.note("to do", name, text)
