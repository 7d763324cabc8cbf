"""Axolotl's YAML files."""

from __future__ import annotations

from typing import Any

from packtrain.tools.convert import axolotl_data, fsdp, grpo, hf_trainer, objectives
from packtrain.tools.convert.conversion import Conversion, Table

TABLE = Table(
    same=hf_trainer.SAME
    | {
        "base_model": "model.source",
        "tokenizer_config": "model.tokenizer",
        "revision_of_model": "model.revision",
        "sequence_len": "data.seq_len",
        "lora_r": "lora.rank",
        **dict.fromkeys(("orpo_alpha", "dpo_beta", "rl_beta", "trl.beta"), "objective.beta"),  # the later one counts
        "dpo_label_smoothing": "objective.label_smoothing",
        "simpo_gamma": "objective.gamma",
        "kto_desirable_weight": "objective.desirable_weight",
        "kto_undesirable_weight": "objective.undesirable_weight",
        "center_rewards_coefficient": "objective.center",
        "early_stopping_patience": "train.patience",
        "expert_parallel_size": "parallel.expert",
        "tensor_parallel_size": "parallel.tensor",
        **dict.fromkeys(("sequence_parallel_degree", "context_parallel_size"), "parallel.context"),
        "wandb_project": "track.wandb",
    },
    worked_out=hf_trainer.WORKED_OUT
    | fsdp.WORKED_OUT
    | {
        **dict.fromkeys(("datasets", "pretraining_dataset"), "data.sources"),
        "activation_offloading": "memory.offload_activations",
        "val_set_size": "data.validation",
        **dict.fromkeys(("chat_template", "chat_template_jinja"), "data.chat_template"),
        "excess_length_strategy": "data.overlong",
        **dict.fromkeys(("micro_batch_size", "batch_size", "sample_packing"), "batch.global_size"),
        "num_epochs": "train.epochs",
        "lr_scheduler": "optim.schedule",
        "cosine_min_lr_ratio": "optim.min_lr_ratio",
        **dict.fromkeys(
            ("adapter", "lora_target_modules", "lora_target_linear", "lora_target_parameters"), "lora.targets"
        ),
        "lora_modules_to_save": "lora.modules_to_save",
        "load_in_4bit": "model.quantize",
        "peft_use_rslora": "lora.rank_stabilized",
        "lora_model_dir": "lora.source",
        "tokens": "model.add_tokens",
        **dict.fromkeys(("rl", "dpo_loss_type", "reward_model", "num_labels"), "objective.kind"),
        **dict.fromkeys(("embedding_lr", "embedding_lr_scale", "loraplus_lr_ratio"), "optim.groups"),
        "saves_per_epoch": "checkpoint.every",
        "evals_per_epoch": "train.validate_every",
    },
    no_effect=[
        *hf_trainer.NO_EFFECT,
        *fsdp.NO_EFFECT,
        *"""model_type tokenizer_type dataset_prepared_path wandb_* xformers_attention sdp_attention flex_attention
        eager_attention eval_sample_packing eval_batch_size pad_to_sequence_len special_tokens.pad_token loss_watchdog_*
        liger_* lora_*_kernel strict heads_k_stride ring_attn_func tiled_mlp* cut_cross_entropy use_*kernels
        use_scattermoe use_sonicmoe experts_implementation fused_attn_kernel gemma4_hybrid_attn_impl
        flex_attn_compile_kwargs.* experimental_skip_move_to_device expert_parallel_num_* use_tensorboard use_ray
        use_otel_metrics otel_* hf_use_auth_token auto_resume_from_checkpoints eot_tokens
        lora_fan_in_fan_out *.sync_each_batch""".split(),  # noqa: SIM905
    ],
    on_by_default=("shuffle_merged_datasets",),
)
_DIALECT = hf_trainer.Dialect(("micro_batch_size", 1), ("num_epochs", 1), ("lr_scheduler", "cosine"), "optimizer")
_METHODS = {
    "dpo": objectives.DPO,
    "ipo": objectives.IPO,
    "orpo": objectives.ORPO,
    "simpo": objectives.SIMPO,
    "kto": objectives.KTO,
    "grpo": objectives.POLICY,
}
# These plugins bring kernels, a layout or a tracker. Any other may change the loss.
_NEUTRAL_PLUGINS = ("CutCrossEntropyPlugin", "LigerPlugin", "KernelsPlugin", "ExpertParallelPlugin", "SwanLabPlugin")
_DEFAULT_WARMUP = 0.03
_LONGEST_DEFAULT_WARMUP = 100


def convert_file(it: Conversion, devices: int | None) -> Conversion:
    overlong = str(it.get("excess_length_strategy", "drop"))
    it.keys |= {"data.seq_len": 512, "checkpoint.keep": 4, "data.overlong": overlong.replace("raise", "error")}
    if it.get("activation_offloading"):
        it.keys["memory.offload_activations"] = True
    in_a_replica = (it.number("tensor_parallel_size") or 1) * (
        it.number("context_parallel_size") or it.number("sequence_parallel_degree") or 1
    )
    replicas = max((devices or 1) // in_a_replica, 1)
    hf_trainer.convert_trainer(it, _DIALECT, devices, replicas, bool(it.get("sample_packing")))
    if "batch_size" in it and "gradient_accumulation_steps" in it:
        it.note("no effect", "batch_size", "gradient_accumulation_steps counts")
    elif "batch_size" in it:  # a replica's, which Axolotl rounds down to whole micro-batches
        micro = it.number("micro_batch_size", 1) or 1
        it.keys["batch.global_size"] = it.number("batch_size") // micro * micro * replicas
    _schedule(it)
    _intervals(it)
    fsdp.convert_sharding(it)
    hf_trainer.held_out(it, "val_set_size")
    if it.get("adapter"):
        _adapter(it)
    if it.get("load_in_4bit"):
        hf_trainer.four_bits(it, "load_in_4bit")
    hf_trainer.double_quantization(it, "bnb_config_kwargs.bnb_4bit_use_double_quant")
    if it.get("quantize_moe_experts") and "model.quantize" in it.keys:
        it.note("no effect", "quantize_moe_experts", "model.quantize covers the experts too")
    if it.get("model_quantization_config_kwargs.dequantize"):
        for name in ("model_quantization_config", "model_quantization_config_kwargs.dequantize"):
            it.note("no effect", name, "weights in FP8 or MXFP4 are always converted as they are read")
    _method(it)
    hf_trainer.settle_lora(it)
    _plugins(it)
    if not it.get("adapter") and _is_the_text_model(it.get("unfrozen_parameters")):
        it.note("no effect", "unfrozen_parameters", "it names the whole text model, which is all that trains on text")
    if it.get("rl") == "grpo":
        grpo.convert_rollouts(it, "trl.")
    _groups(it)
    if "tokens" in it:
        it.keys["model.add_tokens"] = it.get("tokens")
    axolotl_data.convert_datasets(it)
    return it


def _method(it: Conversion) -> None:
    method = str(it.get("rl"))
    loss = it.get("dpo_loss_type", "sigmoid")
    if method == "dpo" and loss in ("ipo", ["ipo"]):
        method = "ipo"
    elif loss not in ("sigmoid", ["sigmoid"]):
        it.unconverted("dpo_loss_type", "only sigmoid and ipo are built in; write another as an objective of your own")
    if "rl" in it:
        objectives.convert_method(it, "rl", method, _METHODS)
    else:
        objectives.convert_method(it, "rl", "", {"": objectives.REWARD if it.get("reward_model") else objectives.LM})
    objectives.check_as_trl_trains(it, "dpo_label_smoothing", disables_dropout=method != "grpo")
    if it.get("orpo_alpha") and "rl" not in it:
        it.unconverted("orpo_alpha", "without rl, it selects Axolotl's own ORPO loss; for TRL's, add rl: orpo")
    model_type = str(it.get("model_type"))
    is_reward = it.keys["objective.kind"] == "reward"
    if "ForTokenClassif" in model_type or ("ForSequenceClassification" in model_type and not is_reward):
        it.unconverted("model_type", "only a language model or a reward model can be trained, and not a classifier")
    if "num_labels" in it and not (is_reward and it.number("num_labels") == 1):
        it.unconverted("num_labels", "the only head that can be trained is a reward model's, which has one output")
    if not it.get("early_stopping_patience") or "rl" in it:  # Axolotl's trainers for `rl` never stop early
        it.keys.pop("train.patience", None)


def _intervals(it: Conversion) -> None:
    """Convert the checkpoints and validations of each epoch, which Axolotl turns into a share of the run."""
    if it.get("rl") != "grpo":
        it.keys.setdefault("checkpoint.every", "epoch")
    for name, key in (("saves_per_epoch", "checkpoint.every"), ("evals_per_epoch", "train.validate_every")):
        if (count := it.number(name, 0) * it.number("num_epochs", 1)) > 1:
            hf_trainer.every_share(it, key, name, 1 / count)
        elif count:
            it.keys.setdefault(key, "epoch")


def _is_the_text_model(patterns: Any) -> bool:
    """Return whether these patterns select a multimodal model's text model with its output layer, and nothing else."""
    modules = {str(each).lstrip("^").removesuffix(".*") for each in patterns} if isinstance(patterns, list) else set()
    return modules - {"embed_tokens"} == {"model.language_model", "lm_head"}


def _plugins(it: Conversion) -> None:
    plugins = it.get("plugins", [])
    names = [str(each).rpartition(".")[2] for each in (plugins if isinstance(plugins, list) else [plugins])]
    if others := [name for name in names if name not in _NEUTRAL_PLUGINS]:
        it.unconverted("plugins", f"{', '.join(others)} is not run, and may change what is trained")
    elif "plugins" in it:
        it.note("no effect", "plugins", "they bring kernels, a layout or a tracker")


def _schedule(it: Conversion) -> None:
    """Convert the settings of the learning rate's schedule.

    Axolotl rounds a share down, takes a warmup_steps of 0 as it stands, and warms up by default.
    """
    keys = it.keys
    steps = it.keys.get("train.iterations")
    if "cosine_min_lr_ratio" in it and keys["optim.schedule"] == "cosine":
        keys["optim.min_lr_ratio"] = it.number("cosine_min_lr_ratio")
    if it.get("lr_scheduler") == "constant":
        return
    if it.number("warmup_steps") == 0:
        keys["optim.warmup"] = 0
    elif "warmup_steps" not in it:
        share = it.number("warmup_ratio", _DEFAULT_WARMUP)
        keys["optim.warmup"] = int(share * steps) if steps else share
        if "warmup_ratio" not in it:
            keys["optim.warmup"] = min(keys["optim.warmup"], _LONGEST_DEFAULT_WARMUP)
        if "warmup_ratio" not in it and not steps:
            it.note("to do", "warmup_steps", "Axolotl warms up for 3% of the run; past 100 iterations, state 100")
    if keys["optim.warmup"] == 1:
        keys["optim.warmup"] = 2


def _groups(it: Conversion) -> None:
    """Convert the rates of some tensors to `optim.groups`. Axolotl gives the output layer the embeddings' rate too."""
    groups = []
    rate = it.keys["optim.lr"]
    scale = it.number("embedding_lr_scale") or (rate and it.number("embedding_lr", 0) / rate)
    if scale:
        groups.append({"match": ["*embed_tokens*", "*lm_head*"], "lr_scale": scale})
        name = "embedding_lr_scale" if "embedding_lr_scale" in it else "embedding_lr"
        it.note("to do", name, "if the model ties lm_head to its embeddings, remove that glob from optim.groups")
    if it.get("adapter") and it.number("loraplus_lr_ratio"):
        groups.append({"match": ["*lora_B*"], "lr_scale": it.number("loraplus_lr_ratio")})
    it.keys |= {"optim.groups": groups} if groups else {}


def _adapter(it: Conversion) -> None:
    stated = []
    for name in ("lora_target_modules", "lora_target_parameters"):
        value = it.get(name) or []
        stated += value if isinstance(value, list) else [value]
    targets = ["all", *stated] if it.get("lora_target_linear") else stated or ["q_proj", "v_proj"]
    hf_trainer.lora(it, targets, "peft_use_rslora")
    if it.get("lora_modules_to_save"):
        it.keys["lora.modules_to_save"] = it.get("lora_modules_to_save")
    if "lora_model_dir" in it:
        hf_trainer.from_an_adapter(it, "lora_model_dir")
    if it.get("adapter") not in ("lora", "qlora"):
        it.unconverted("adapter", "it becomes plain LoRA")
