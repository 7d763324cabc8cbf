"""The YAML files of Axolotl and LLaMA-Factory, which both hand most settings on to Transformers' trainer."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from packtrain.errors import InputError
from packtrain.tools.convert.conversion import Conversion, Table

_SAME = {
    "learning_rate": "optim.lr",
    "warmup_steps": "optim.warmup",
    "weight_decay": "optim.weight_decay",
    "max_grad_norm": "optim.clip",
    "adam_epsilon": "optim.eps",
    "lora_alpha": "lora.alpha",
    "output_dir": "run.dir",
    "save_total_limit": "checkpoint.keep",
    "seed": "seed",
}
_WORKED_OUT = {
    "gradient_accumulation_steps": "batch.global_size",
    "max_steps": "train.iterations",
    "warmup_ratio": "optim.warmup",
    **dict.fromkeys(("adam_beta1", "adam_beta2"), "optim.betas"),
    **dict.fromkeys(("bf16", "fp16"), "train.precision"),
    "gradient_checkpointing": "memory.recompute",
    "save_steps": "checkpoint.every",
    "eval_steps": "train.validate_every",
    "deepspeed": "parallel.zero",
}
_NO_EFFECT = """
    logging_* *_num_workers trust_remote_code gradient_checkpointing_kwargs.* ddp_* *_strategy tf32 flash_att*
    resume_from_checkpoint per_device_eval_batch_size
""".split()  # noqa: SIM905
AXOLOTL = Table(
    same=_SAME
    | {
        "base_model": "model.source",
        "tokenizer_config": "model.tokenizer",
        "revision_of_model": "model.revision",
        "sequence_len": "data.seq_len",
        "lora_r": "lora.rank",
        "rl_beta": "objective.beta",
        "wandb_project": "track.wandb",
    },
    worked_out=_WORKED_OUT
    | {
        "datasets": "data.sources",
        "val_set_size": "data.validation",
        "chat_template": "data.chat_template",
        **dict.fromkeys(("micro_batch_size", "sample_packing"), "batch.global_size"),
        "num_epochs": "train.epochs",
        "lr_scheduler": "optim.schedule",
        **dict.fromkeys(("adapter", "lora_target_modules", "lora_target_linear"), "lora.targets"),
        "lora_model_dir": "lora.source",
        "tokens": "model.add_tokens",
        "rl": "objective.kind",
    },
    no_effect=[
        *_NO_EFFECT,
        *"""model_type tokenizer_type dataset_prepared_path wandb_* attn_implementation *_attention *s_per_epoch
        eval_sample_packing pad_to_sequence_len special_tokens.pad_token loss_watchdog_* liger_* strict""".split(),  # noqa: SIM905
    ],
)
LLAMA_FACTORY = Table(
    same=_SAME
    | {
        "model_name_or_path": "model.source",
        "model_revision": "model.revision",
        "cutoff_len": "data.seq_len",
        "lora_rank": "lora.rank",
        "pref_beta": "objective.beta",
    },
    worked_out=_WORKED_OUT
    | {
        **dict.fromkeys(("dataset", "dataset_dir"), "data.sources"),
        "val_size": "data.validation",
        "template": "data.chat_template",
        **dict.fromkeys(("per_device_train_batch_size", "packing"), "batch.global_size"),
        "num_train_epochs": "train.epochs",
        "lr_scheduler_type": "optim.schedule",
        **dict.fromkeys(("finetuning_type", "lora_target"), "lora.targets"),
        "adapter_name_or_path": "lora.source",
        **dict.fromkeys(("stage", "pref_loss"), "objective.kind"),
    },
    no_effect=[*_NO_EFFECT, "do_train", "plot_loss", "overwrite_*", "save_only_model", "report_to"],
)
_SCHEDULES = {"cosine": "cosine", "linear": "linear", "constant": "constant", "constant_with_warmup": "constant"}
_AXOLOTL_COLUMNS = {"field_messages": "messages", "field_chosen": "chosen", "field_rejected": "rejected"}
_FACTORY_COLUMNS = {"query": "input", "response": "completion", "kto_tag": "label"}


def convert_axolotl(it: Conversion, devices: int | None) -> Conversion:
    it.keys |= {"data.seq_len": 512}
    _trainer(
        it, devices, ("micro_batch_size", "num_epochs", "lr_scheduler", "optimizer", "sample_packing", "val_set_size")
    )
    if it.get("adapter"):
        targets = [] if it.get("lora_target_linear") else it.get("lora_target_modules", ["q_proj", "v_proj"])
        _lora(it, targets, "lora_model_dir")
    if it.get("adapter", "lora") != "lora":
        it.unsupported("adapter", "it becomes plain LoRA, on weights that are not quantised")
    _objective(it, "rl", it.get("rl"), {None: "lm", "dpo": "dpo"})
    _template(it, "chat_template")
    if "tokens" in it:
        it.keys["model.add_tokens"] = it.get("tokens")
    datasets = it.get("datasets", [])
    if not isinstance(datasets, list) or not all(isinstance(each, dict) and each.get("path") for each in datasets):
        raise InputError(f"{it.place('datasets')}: datasets must be a list, and each entry needs a path")
    if datasets:
        it.keys["data.sources"] = [_axolotl_source(it, dict(each)) for each in datasets]
    return it


def _axolotl_source(it: Conversion, entry: dict[str, Any]) -> dict[str, Any]:
    path, kind = str(entry.pop("path")), str(entry.pop("type", "alpaca"))
    is_local = os.path.exists(path) or Path(path).suffix[1:].isalpha() or path.startswith((".", "/")) or "://" in path
    source: dict[str, Any] = {"path" if is_local else "hub": path}
    names = {"field": "field"} | ({} if is_local else {"name": "config", "split": "split", "revision": "revision"})
    source |= {ours: entry.pop(theirs) for theirs, ours in names.items() if theirs in entry}
    if columns := {ours: entry.pop(theirs) for theirs, ours in _AXOLOTL_COLUMNS.items() if theirs in entry}:
        source["columns"] = columns
    if not kind.startswith(("chat_template", "completion")):
        it.unsupported(
            "datasets", f"{path}: the model's chat template takes the place of the prompt format {kind[:40]}"
        )
    if rest := [key for key, value in entry.items() if value is not None and key != "ds_type"]:
        it.unsupported("datasets", f"{path}: not translated: {', '.join(rest)}; check it with `packtrain data show`")
    return source


def convert_llama_factory(it: Conversion, devices: int | None) -> Conversion:
    it.keys |= {"data.seq_len": 2048, "memory.recompute": "full"}
    names = "per_device_train_batch_size", "num_train_epochs", "lr_scheduler_type", "optim", "packing", "val_size"
    _trainer(it, devices, names, packs=it.get("stage") == "pt", default_epochs=3, default_schedule="linear")
    if (kind := it.get("finetuning_type", "lora")) == "lora":
        it.keys.setdefault("lora.rank", 8)
        targets = it.get("lora_target", "all")
        _lora(
            it,
            targets if targets == "all" else [each.strip() for each in str(targets).split(",")],
            "adapter_name_or_path",
        )
    elif kind != "full":
        it.unsupported("finetuning_type", "all weights train; name those to keep in model.freeze")
    _objective(it, "stage", it.get("stage", "sft"), {"pt": "lm", "sft": "lm", "dpo": "dpo"})
    if it.get("pref_loss", "sigmoid") != "sigmoid":
        it.unsupported("pref_loss", "DPO's own loss stands in for it; write another as an objective of your own")
    _template(it, "template")
    folder = Path(str(it.get("dataset_dir", "data")))
    try:
        known = dict(json.loads((folder / "dataset_info.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        known = {}
    wanted = [each.strip() for each in str(it.get("dataset", "")).split(",") if each.strip()]
    if sources := [_factory_source(it, folder, name, known.get(name)) for name in wanted]:
        it.keys["data.sources"] = sources
    return it


def _factory_source(it: Conversion, folder: Path, name: str, entry: Any) -> dict[str, Any]:
    if not isinstance(entry, dict) or not (entry.get("file_name") or entry.get("hf_hub_url")):
        it.note(
            "to do", "dataset", f"{folder}/dataset_info.json does not describe {name}; put its path in data.sources"
        )
        return {"path": name}
    source: dict[str, Any] = (
        {"hub": entry["hf_hub_url"]} if "hf_hub_url" in entry else {"path": str(folder / entry["file_name"])}
    )
    source |= {
        ours: entry[theirs]
        for theirs, ours in (("subset", "config"), ("split", "split"))
        if theirs in entry and "hub" in source
    }
    parts = _FACTORY_COLUMNS | ({"prompt": "text"} if it.get("stage") == "pt" else {})
    columns = {parts.get(part, part): column for part, column in entry.get("columns", {}).items()}
    media = [part for part in ("images", "videos", "audios") if columns.pop(part, None)]
    if rest := [*media, *(key for key in ("tags", "num_samples") if key in entry)]:
        it.unsupported("dataset", f"{name}: not translated: {', '.join(rest)}; check it with `packtrain data show`")
    return source | ({"columns": columns} if columns else {})


def _trainer(
    it: Conversion,
    devices: int | None,
    names: tuple[str, ...],
    packs: bool = False,
    default_epochs: int = 1,
    default_schedule: str = "cosine",
) -> None:
    """`names` holds this tool's own words for some settings."""
    (micro, epochs, schedule, optimiser, packing, held_out), keys = names, it.keys
    keys |= {"seed": 42, "optim.lr": 5e-5, "optim.warmup": 0, "optim.weight_decay": 0, "optim.min_lr_ratio": 0}
    it.take_the_same()
    keys["optim.betas"] = [it.number("adam_beta1", 0.9), it.number("adam_beta2", 0.999)]
    keys["optim.schedule"] = _SCHEDULES.get(style := str(it.get(schedule, default_schedule)), "cosine")
    if style not in _SCHEDULES:
        it.unsupported(schedule, "cosine stands in for it")
    if optimiser in it:
        is_adam = str(it.get(optimiser)).startswith("adamw_torch") and "bit" not in str(it.get(optimiser))
        it.note("no effect" if is_adam else "unsupported", optimiser, "the optimiser is always AdamW in fp32")
    keys["parallel.data"] = devices or 1
    keys["batch.global_size"] = it.number(micro, 1) * it.number("gradient_accumulation_steps", 1) * (devices or 1)
    if not devices:
        it.note("to do", micro, "the global batch is that of one GPU; give --devices for more")
    if not it.get(packing, packs):
        it.unsupported(packing, "records are always packed, so a batch holds more of them; lower batch.global_size")
    steps = 0 if str(it.get("max_steps", 0)).startswith("-") else it.number("max_steps", 0)
    keys |= {"train.iterations": steps} if steps else {"train.epochs": it.number(epochs, default_epochs)}
    if (ratio := it.number("warmup_ratio")) and steps:
        keys["optim.warmup"] = round(ratio * steps)
    elif ratio:
        keys["optim.warmup"] = "auto"
        it.note("to do", "warmup_ratio", f"set optim.warmup to {ratio} of the iterations that `data prepare` prints")
    if it.get("bf16") is True or it.get("fp16") is True:
        keys["train.precision"] = "bf16" if it.get("bf16") is True else "fp16"
    if "gradient_checkpointing" in it:
        keys["memory.recompute"] = "full" if it.get("gradient_checkpointing") else "none"
    for name, key, is_share in (
        ("save_steps", "checkpoint.every", False),
        ("eval_steps", "train.validate_every", False),
        (held_out, "data.validation", True),
    ):
        if (value := it.number(name)) and (value < 1) == is_share:
            keys[key] = value
        elif value:
            it.note("to do", name, f"set {key}, which takes {'a share' if is_share else 'iterations'}")


def _lora(it: Conversion, targets: Any, adapter: str) -> None:
    it.keys["lora.targets"] = targets or "all"
    if adapter in it:
        it.keys["lora.source"] = str(it.get(adapter))
    if "lora_dropout" in it:
        it.note("unsupported" if it.number("lora_dropout") else "no effect", "lora_dropout", "Packtrain has no dropout")


def _objective(it: Conversion, name: str, kind: Any, known: dict[Any, str]) -> None:
    it.keys["objective.kind"] = known.get(kind if kind is None else str(kind), "lm")
    if kind is not None and str(kind) not in known:
        it.unsupported(name, f"{kind} is not built in; write it as an objective of your own")
    if it.keys["objective.kind"] != "dpo":
        it.keys.pop("objective.beta", None)
    if "lora.targets" not in it.keys:
        for key in ("lora.rank", "lora.alpha"):
            it.keys.pop(key, None)


def _template(it: Conversion, name: str) -> None:
    if it.get(name) == "chatml":
        it.keys["data.chat_template"] = "chatml"
    elif it.get(name, "tokenizer_default") != "tokenizer_default":
        it.note(
            "to do", name, f"the model's own template is used; if that is not {it.get(name)}, set data.chat_template"
        )
