"""Axolotl's YAML files."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from packtrain.errors import InputError
from packtrain.tools.convert import grpo, hf_trainer, images
from packtrain.tools.convert.conversion import Conversion, Table, changes_what_is_trained

TABLE = Table(
    same=hf_trainer.SAME
    | {
        "base_model": "model.source",
        "tokenizer_config": "model.tokenizer",
        "revision_of_model": "model.revision",
        "sequence_len": "data.seq_len",
        "lora_r": "lora.rank",
        **dict.fromkeys(("dpo_beta", "rl_beta", "trl.beta"), "objective.beta"),  # the later one counts
        "tensor_parallel_size": "parallel.tensor",
        **dict.fromkeys(("sequence_parallel_degree", "context_parallel_size"), "parallel.context"),
        "wandb_project": "track.wandb",
    },
    worked_out=hf_trainer.WORKED_OUT
    | images.OF_AXOLOTL
    | {
        "datasets": "data.sources",
        "activation_offloading": "memory.offload_activations",
        "val_set_size": "data.validation",
        **dict.fromkeys(("chat_template", "chat_template_jinja"), "data.chat_template"),
        "excess_length_strategy": "data.overlong",
        **dict.fromkeys(("micro_batch_size", "batch_size", "sample_packing"), "batch.global_size"),
        "num_epochs": "train.epochs",
        "lr_scheduler": "optim.schedule",
        "cosine_min_lr_ratio": "optim.min_lr_ratio",
        **dict.fromkeys(("adapter", "lora_target_modules", "lora_target_linear"), "lora.targets"),
        "lora_modules_to_save": "lora.modules_to_save",
        "load_in_4bit": "model.quantize",
        "peft_use_rslora": "lora.alpha",
        "lora_model_dir": "lora.source",
        "tokens": "model.add_tokens",
        "rl": "objective.kind",
        **dict.fromkeys(("embedding_lr", "embedding_lr_scale", "loraplus_lr_ratio"), "optim.groups"),
        "saves_per_epoch": "checkpoint.every",
        "evals_per_epoch": "train.validate_every",
    },
    no_effect=[
        *hf_trainer.NO_EFFECT,
        *"""model_type tokenizer_type dataset_prepared_path wandb_* xformers_attention sdp_attention flex_attention
        eager_attention eval_sample_packing eval_batch_size pad_to_sequence_len special_tokens.pad_token loss_watchdog_*
        liger_* lora_*_kernel strict heads_k_stride ring_attn_func tiled_mlp* skip_prepare_dataset""".split(),  # noqa: SIM905
    ],
    on_by_default=("shuffle_merged_datasets",),
)
_DIALECT = hf_trainer.Dialect(("micro_batch_size", 1), ("num_epochs", 1), ("lr_scheduler", "cosine"), "optimizer")
_COLUMNS = {"field_messages": "messages", "field_chosen": "chosen", "field_rejected": "rejected"}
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
    for name, key in (("saves_per_epoch", "checkpoint.every"), ("evals_per_epoch", "train.validate_every")):
        if count := it.number(name, 0) * it.number("num_epochs", 1):
            hf_trainer.every_share(it, key, name, min(1 / count, 1 - 1e-9))
    hf_trainer.held_out(it, "val_set_size")
    if it.get("adapter"):
        _adapter(it)
    if it.get("load_in_4bit"):
        hf_trainer.four_bits(it, "load_in_4bit")
    hf_trainer.objective(it, "rl", it.get("rl"), {None: "lm", "dpo": "dpo", "grpo": "policy"})
    if it.get("dpo_loss_type", "sigmoid") not in ("sigmoid", ["sigmoid"]):
        it.unconverted("dpo_loss_type", "only DPO's own loss is built in; write another as an objective of your own")
    if "ForSequenceClassification" in (model_type := str(it.get("model_type"))) or "ForTokenClassif" in model_type:
        it.unconverted("model_type", "only a language model can be trained, and not a classifier or a reward model")
    if it.get("rl") == "grpo":
        grpo.convert_rollouts(it, "trl.")
    _groups(it)
    images.convert_axolotl(it)
    hf_trainer.template(it, "chat_template_jinja" if "chat_template_jinja" in it else "chat_template")
    if "tokens" in it:
        it.keys["model.add_tokens"] = it.get("tokens")
    datasets = it.get("datasets", [])
    if not isinstance(datasets, list) or not all(isinstance(each, dict) and each.get("path") for each in datasets):
        raise InputError(f"{it.place('datasets')}: datasets must be a list, and each entry needs a path")
    if datasets:
        it.keys["data.sources"] = [_source(it, dict(each)) for each in datasets]
    return it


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
    stated = it.get("lora_target_modules") or []
    stated = stated if isinstance(stated, list) else [stated]
    targets = ["all", *stated] if it.get("lora_target_linear") else stated or ["q_proj", "v_proj"]
    hf_trainer.lora(it, targets, "peft_use_rslora")
    if it.get("lora_modules_to_save"):
        it.keys["lora.modules_to_save"] = it.get("lora_modules_to_save")
    if "lora_model_dir" in it:
        hf_trainer.from_an_adapter(it, "lora_model_dir")
    if it.get("adapter") not in ("lora", "qlora"):
        it.unconverted("adapter", "it becomes plain LoRA")


def _source(it: Conversion, entry: dict[str, Any]) -> dict[str, Any]:
    path = str(entry.pop("path"))
    kind = str(entry.pop("type", "chat_template" if it.get("rl") == "grpo" else "alpaca"))
    is_local = os.path.exists(path) or Path(path).suffix[1:].isalpha() or path.startswith((".", "/")) or "://" in path
    source: dict[str, Any] = {"path" if is_local else "hub": path}
    names = {"field": "field", "split": "split"} | ({} if is_local else {"name": "config", "revision": "revision"})
    source |= {ours: entry.pop(theirs) for theirs, ours in names.items() if theirs in entry}
    if columns := {ours: entry.pop(theirs) for theirs, ours in _COLUMNS.items() if theirs in entry}:
        source["columns"] = columns
    if it.get("rl") == "grpo" and not kind.startswith("chat_template"):
        it.note("to do", "datasets", f"{path}: {kind[:60]} is not run; apply it, and give each record its prompt")
    elif not kind.startswith(("chat_template", "completion")):
        text = f"{path}: the model's chat template takes the place of the prompt format {kind[:40]}"
        it.unsupported("datasets", text)
    if masks := [key for key, value in entry.items() if changes_what_is_trained(key, value)]:
        it.unconverted("datasets", f"{path}: {', '.join(masks)} chooses other tokens to train than the answers")
    if rest := [key for key, value in entry.items() if value is not None and key not in ("ds_type", *masks)]:
        it.unsupported("datasets", f"{path}: not translated: {', '.join(rest)}; check it with `packtrain data show`")
    return source
