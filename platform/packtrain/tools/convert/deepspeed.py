"""A DeepSpeed config. Its names are dotted here, and `auto` leaves a value to whatever trainer uses the config."""

from __future__ import annotations

from packtrain.tools.convert.conversion import Conversion, Table

TABLE = Table(
    same={
        "train_batch_size": "batch.global_size",
        "train_micro_batch_size_per_gpu": "batch.micro_size",
        "zero_optimization.stage": "parallel.zero",
        "gradient_clipping": "optim.clip",
        "optimizer.params.lr": "optim.lr",
        "optimizer.params.eps": "optim.eps",
        "optimizer.params.weight_decay": "optim.weight_decay",
        "scheduler.params.warmup_max_lr": "optim.lr",
        "scheduler.params.warmup_num_steps": "optim.warmup",
        "scheduler.params.total_num_steps": "train.iterations",
        "scheduler.params.cos_min_ratio": "optim.min_lr_ratio",
    },
    worked_out={
        "gradient_accumulation_steps": "batch.global_size",
        "zero_optimization.offload_optimizer.device": "memory.offload",
        **dict.fromkeys(("bf16.enabled", "fp16.enabled"), "train.precision"),
        "optimizer.params.betas": "optim.betas",
        "scheduler.type": "optim.schedule",
    },
    no_effect="""
        zero_optimization.*bucket_size zero_optimization.stage3_* zero_optimization.overlap_comm *.pin_memory
        zero_optimization.contiguous_gradients zero_optimization.allgather_partitions zero_optimization.reduce_scatter
        zero_optimization.round_robin_gradients zero_optimization.sub_group_size zero_optimization.max_*
        zero_optimization.gather_16bit* zero_allow_untested_optimizer zero_force_ds_cpu_optimizer steps_per_print
        fp16.loss_scale* fp16.initial_scale_power fp16.hysteresis fp16.min_loss_scale fp16.auto_cast optimizer.type
        wall_clock_breakdown flops_profiler.* tensorboard.* activation_checkpointing.*
    """.split(),  # noqa: SIM905
)
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}


def convert_config(it: Conversion, devices: int | None) -> Conversion:
    for name in [name for name, setting in it.settings.items() if setting.value == "auto"]:
        it.note("no effect", name, "auto leaves it to the trainer")
        del it.settings[name]
    it.keys["parallel.zero"] = 0
    if "optimizer.type" in it:
        it.keys |= {"optim.betas": it.get("optimizer.params.betas", [0.9, 0.999]), "optim.weight_decay": 0}
        it.keys |= {"optim.schedule": "constant", "optim.warmup": 0, "optim.clip": 0}
        if str(it.get("optimizer.type")).lower() == "muon":
            it.muon("optimizer.type")
        elif str(it.get("optimizer.type")).lower() not in ("adam", "adamw", "fusedadam"):
            it.unsupported("optimizer.type", "AdamW stands in for it; optim.kind takes muon or a class of your own")
    if "scheduler.type" in it:
        it.keys |= {"optim.schedule": _SCHEDULES.get(str(it.get("scheduler.type")), "cosine"), "optim.min_lr_ratio": 0}
        if str(it.get("scheduler.type")) not in _SCHEDULES:
            it.unsupported("scheduler.type", "cosine stands in for it")
        is_linear = it.get("scheduler.params.warmup_type") == "linear"
        it.note("no effect" if is_linear else "unsupported", "scheduler.params.warmup_type", "the warm-up is linear")
    it.take_the_same()
    if devices:
        it.keys["parallel.data"] = devices
    if "train_batch_size" not in it and "train_micro_batch_size_per_gpu" in it:
        each = it.number("train_micro_batch_size_per_gpu") * it.number("gradient_accumulation_steps", 1)
        it.keys["batch.global_size"] = each * (devices or 1)
        if not devices:
            it.note("to do", "train_batch_size", "the global batch is that of one GPU; give --devices for more")
    elif "train_batch_size" not in it:
        it.note("to do", "batch.global_size", "the config leaves the batch to the trainer")
    if precision := next((each for each in ("bf16", "fp16") if it.get(f"{each}.enabled")), None):
        it.keys["train.precision"] = precision
    if (target := it.get("zero_optimization.offload_optimizer.device", "none")) != "none":
        it.keys["memory.offload"] = True
        if target != "cpu":
            it.unsupported("zero_optimization.offload_optimizer.device", "the optimiser goes to host memory instead")
    return it
