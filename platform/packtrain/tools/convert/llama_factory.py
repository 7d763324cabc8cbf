"""LLaMA-Factory's YAML files, and the `dataset_info.json` that they refer to."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from packtrain.tools.convert import hf_trainer, objectives
from packtrain.tools.convert.conversion import Conversion, Table

TABLE = Table(
    same=hf_trainer.SAME
    | {
        "model_name_or_path": "model.source",
        "model_revision": "model.revision",
        "cutoff_len": "data.seq_len",
        "lora_rank": "lora.rank",
        "pref_beta": "objective.beta",
        "dpo_label_smoothing": "objective.label_smoothing",
        "simpo_gamma": "objective.gamma",
        "kto_chosen_weight": "objective.desirable_weight",
        "kto_rejected_weight": "objective.undesirable_weight",
        "early_stopping_steps": "train.patience",
    },
    worked_out=hf_trainer.WORKED_OUT
    | {
        **dict.fromkeys(("dataset", "dataset_dir", "mix_strategy", "interleave_probs", "max_samples"), "data.sources"),
        "val_size": "data.validation",
        "template": "data.chat_template",
        **dict.fromkeys(("per_device_train_batch_size", "packing", "neat_packing"), "batch.global_size"),
        "num_train_epochs": "train.epochs",
        "lr_scheduler_type": "optim.schedule",
        "disable_gradient_checkpointing": "memory.recompute",
        **dict.fromkeys(("finetuning_type", "lora_target"), "lora.targets"),
        "additional_target": "lora.modules_to_save",
        **dict.fromkeys(("quantization_bit", "quantization_method", "quantization_type"), "model.quantize"),
        "use_rslora": "lora.rank_stabilized",
        "use_muon": "optim.kind",
        "loraplus_lr_ratio": "optim.groups",
        "adapter_name_or_path": "lora.source",
        **dict.fromkeys(("stage", "pref_loss"), "objective.kind"),
    },
    no_effect=[*hf_trainer.NO_EFFECT, "plot_loss", "use_v1_kernels"],
    on_by_default=("enable_thinking",),
)
_STAGES = {"pt": objectives.LM, "sft": objectives.LM, "rm": objectives.REWARD, "kto": objectives.KTO}
_PREFERENCE_LOSSES = {
    "sigmoid": objectives.DPO,
    "ipo": objectives.IPO,
    "orpo": {**objectives.ORPO, "lm_loss_on": "answer"},
    "simpo": objectives.SIMPO,
}
_COLUMNS = {"query": "input", "response": "completion", "kto_tag": "label"}


def _listed(value: Any) -> list[str]:
    words = map(str, value) if isinstance(value, list) else str(value).split(",")
    return [each.strip() for each in words if each.strip()]


def convert_file(it: Conversion, devices: int | None) -> Conversion:
    it.keys |= {"data.seq_len": 2048, "data.overlong": "truncate", "lora.rank": 8}
    packs = bool(it.get("neat_packing") or it.get("packing", it.get("stage") == "pt"))
    hf_trainer.convert_trainer(it, hf_trainer.Dialect(), devices, devices or 1, packs)
    recomputes = not it.get("disable_gradient_checkpointing") or it.get("gradient_checkpointing")
    it.keys["memory.recompute"] = "full" if recomputes else "none"
    hf_trainer.held_out(it, "val_size")
    if it.get("use_muon"):
        it.muon("use_muon")
    if (kind := it.get("finetuning_type", "lora")) == "lora":
        _adapter(it)
    if it.number("quantization_bit") == 4 and it.get("quantization_method", "bnb") in ("bnb", "bitsandbytes"):
        hf_trainer.four_bits(it, "quantization_bit", ("quantization_type", "nf4"))
    elif it.get("quantization_bit"):
        it.unsupported("quantization_bit", "only bitsandbytes' four bits are implemented, so nothing is quantised")
    hf_trainer.double_quantization(it, "double_quantization")
    if kind in ("lora", "full"):
        it.note("translated", "finetuning_type", "lora" if kind == "lora" else "no lora, so all weights train")
    else:
        it.unconverted("finetuning_type", "all weights would train; name those to keep in model.freeze")
    _method(it)
    hf_trainer.settle_lora(it)
    hf_trainer.template(it, "template")
    folder = Path(str(it.get("dataset_dir", "data")))
    try:
        known = dict(json.loads((folder / "dataset_info.json").read_bytes()))
    except (OSError, ValueError, TypeError):
        known = {}
    if sources := [_source(it, folder, name, known.get(name)) for name in _listed(it.get("dataset", ""))]:
        it.keys["data.sources"] = _mixed(it, [_first_records(it, source) for source in sources])
    return it


def _method(it: Conversion) -> None:
    stage = str(it.get("stage", "sft"))
    if stage == "dpo":
        objectives.convert_method(it, "pref_loss", str(it.get("pref_loss", "sigmoid")), _PREFERENCE_LOSSES)
    else:
        objectives.convert_method(it, "stage", stage, _STAGES)
    if stage in ("dpo", "kto"):
        objectives.without_dropout(it)
    if it.keys["objective.kind"] == "simpo":  # LLaMA-Factory smooths only DPO's own loss
        it.keys.pop("objective.label_smoothing", None)
    if stage == "rm":
        it.unsupported("stage", "the reward's head has no dropout before it, where LLaMA-Factory's value head has 0.1")
    if "stage" not in it and (named := objectives.method_in_names(it)):
        it.unconverted("objective.kind", f"the name {named.name} suggests {named.method}, but the file has no stage")


def _first_records(it: Conversion, source: dict[str, Any]) -> dict[str, Any]:
    """Apply `max_samples`, which keeps the first records of each dataset. Only a hub dataset can be cut in that way."""
    if (most := it.number("max_samples")) is None:
        return source
    if "hub" in source and "[" not in (split := str(source.get("split", "train"))):
        return source | {"split": f"{split}[:{most}]"}
    count = _count_records(Path(source["path"])) if "path" in source else None
    if count is None or count > most:
        origin = source.get("path") or source["hub"]
        it.unsupported(
            "max_samples", f"all of {origin} is trained; put its first {most} records in a file of their own"
        )
    return source


def _count_records(path: Path) -> int | None:
    """Return the number of records in a JSON or JSON Lines file, or None for any other file."""
    try:
        if path.suffix == ".jsonl":
            with path.open("rb") as lines:
                return sum(1 for line in lines if line.strip())
        records = json.loads(path.read_bytes()) if path.suffix == ".json" else None
    except (OSError, ValueError):
        return None
    return len(records) if isinstance(records, list) else None


def _adapter(it: Conversion) -> None:
    it.keys["lora.alpha"] = it.keys.get("lora.alpha") or 2 * it.keys["lora.rank"]
    hf_trainer.lora(it, _listed(it.get("lora_target", "all")), "use_rslora")
    if it.number("loraplus_lr_ratio"):
        it.keys["optim.groups"] = [{"match": ["*lora_B*"], "lr_scale": it.number("loraplus_lr_ratio")}]
    if it.get("additional_target"):
        it.keys["lora.modules_to_save"] = _listed(it.get("additional_target"))
    adapters = _listed(it.get("adapter_name_or_path", ""))
    if len(adapters) > 1 or (adapters and it.get("create_new_adapter")):
        text = "it merges adapters into the model; do that with PEFT, and name the result as model.source"
        it.unconverted("adapter_name_or_path", text)
    elif adapters:
        hf_trainer.from_an_adapter(it, "adapter_name_or_path")


def _mixed(it: Conversion, sources: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if it.get("mix_strategy", "concat") == "concat":
        return sources
    weights = _listed(it.get("interleave_probs", [1] * len(sources)))
    it.note("to do", "mix_strategy", "the sources' shares are kept, but an epoch is as long as all of them together")
    if len(weights) != len(sources):
        it.unsupported("interleave_probs", "it needs one share for each dataset")
        return sources
    return [source | {"weight": weight} for source, weight in zip(sources, map(_as_number, weights), strict=True)]


def _as_number(text: str) -> float | str:
    """Return the text as a number. Text that is no number is left as it is, for the recipe to refuse."""
    return float(text) if text.replace(".", "", 1).isdecimal() else text


def _source(it: Conversion, folder: Path, name: str, entry: Any) -> dict[str, Any]:
    if not isinstance(entry, dict) or not (entry.get("file_name") or entry.get("hf_hub_url")):
        text = f"{folder}/dataset_info.json does not describe {name}; put its path in data.sources"
        it.note("to do", "dataset", text)
        return {"path": name}
    source: dict[str, Any] = {"path": str(folder / str(entry.get("file_name")))}
    if "hf_hub_url" in entry:
        names = {"hf_hub_url": "hub", "subset": "config", "split": "split"}
        source = {ours: entry[theirs] for theirs, ours in names.items() if theirs in entry}
    parts = _COLUMNS | ({"prompt": "text"} if it.get("stage") == "pt" else {})
    stated = entry["columns"] if isinstance(entry.get("columns"), dict) else {}
    columns = {parts.get(part, part): column for part, column in stated.items()}
    if media := [part for part in ("images", "videos", "audios") if columns.pop(part, None)]:
        it.unconverted("dataset", f"{name} has {' and '.join(media)}, and Packtrain trains on text alone")
    if rest := [key for key in ("tags", "num_samples") if key in entry and not _are_usual_tags(entry[key])]:
        it.unsupported("dataset", f"{name}: not translated: {', '.join(rest)}; check it with `packtrain data show`")
    if entry.get("formatting", "alpaca") == "alpaca" and it.get("stage") != "pt":
        it.unsupported("columns.query", "a record's input follows its instruction after a blank line, not a line break")
    return source | ({"columns": columns} if columns else {})


def _are_usual_tags(tags: Any) -> bool:
    return isinstance(tags, dict) and all(
        hf_trainer.is_usual_name(tag.removesuffix("_tag"), name) for tag, name in tags.items()
    )
