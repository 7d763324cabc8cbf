"""What a training method implies for a recipe, whichever tool names it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from packtrain.tools.convert.conversion import Conversion

Method = Mapping[str, Any]  # a recipe's objective section, with the defaults that the tools share

LM: Method = {"kind": "lm"}
DPO: Method = {"kind": "dpo"}
IPO: Method = {"kind": "dpo", "loss": "ipo"}
ORPO: Method = {"kind": "orpo"}
SIMPO: Method = {"kind": "simpo", "beta": 0.1}
KTO: Method = {"kind": "kto"}
REWARD: Method = {"kind": "reward"}
POLICY: Method = {"kind": "policy"}

_ON_PAIRS = ("dpo", "orpo", "simpo", "reward")
# The methods that use each key. The tools accept such a setting with any method, and ignore it with the others.
_USED_BY = {
    "objective.beta": ("dpo", "orpo", "simpo", "kto", "policy"),
    "objective.label_smoothing": ("dpo", "simpo"),
    "objective.gamma": ("simpo",),
    "objective.desirable_weight": ("kto",),
    "objective.undesirable_weight": ("kto",),
    "objective.center": ("reward",),
}
_IN_NAMES = (
    "sft",
    "dpo",
    "kto",
    "orpo",
    "simpo",
    "cpo",
    "ipo",
    "bco",
    "grpo",
    "rloo",
    "ppo",
    "gkd",
    "reward",
    "rm",
    "prm",
)


class NamedMethod(NamedTuple):
    name: str
    method: str


def method_in_names(it: Conversion) -> NamedMethod | None:
    """Return the method that the name of the file or of its output suggests, if that is neither SFT nor DPO."""
    names = [os.path.basename(it.file), *(str(it.get(name, "")) for name in ("output_dir", "hub_model_id", "run_name"))]
    for name in names:
        words = [word for word in re.split(r"[^a-z]+", name.lower()) if word in _IN_NAMES]
        if words and words[-1] not in ("sft", "dpo"):
            return NamedMethod(name, "reward" if words[-1] == "rm" else words[-1])
    return None


def convert_method(it: Conversion, name: str, stated: str, known: Mapping[str, Method]) -> None:
    """Convert the method that the setting `name` states. Call it after the length and LoRA are converted."""
    keys = it.keys
    if stated not in known:
        it.unconverted(name, f"{stated} is not built in; write it as an objective of your own")
    for key, value in known.get(stated, LM).items():
        keys.setdefault(f"objective.{key}", value)
    kind = keys["objective.kind"]
    for key, users in _USED_BY.items():
        if kind not in users:
            keys.pop(key, None)
    if keys.get("objective.loss") == "ipo":
        keys.pop("objective.label_smoothing", None)
    if kind in _ON_PAIRS:
        keys["data.seq_len"] *= 2  # that tool limits the prompt with one answer, and a sample holds both sides
    has_reference = kind in ("dpo", "kto") or (kind == "policy" and keys.get("objective.beta"))
    if has_reference and "lora.source" in keys:
        it.unconverted(name, "the reference is the model with that adapter, and not the bare base as in that tool")


def without_dropout(it: Conversion) -> None:
    """Turn LoRA's dropout off, for a trainer that does so whatever the file or the adapter states."""
    had_dropout = it.keys.pop("lora.dropout", None)
    if "lora.source" in it.keys:
        it.keys["lora.dropout"] = 0
    if had_dropout and "lora_dropout" in it:
        it.note("no effect", "lora_dropout", "that tool's trainer for this method turns all dropout off")


def check_as_trl_trains(it: Conversion, smoothing: str, disables_dropout: bool = True) -> None:
    """Account for what TRL's trainers do beyond the method's own loss. `smoothing` names label smoothing."""
    kind = it.keys["objective.kind"]
    if disables_dropout and kind != "lm":
        without_dropout(it)
    if kind == "simpo" and (weight := it.number("cpo_alpha", 1)):
        text = f"TRL adds {weight} times the chosen side's cross-entropy to SimPO's loss; it is SimPO with cpo_alpha: 0"
        it.unconverted("cpo_alpha", text)
    elif "cpo_alpha" in it and kind == "simpo":
        it.note("no effect", "cpo_alpha", "it is off")
    if kind == "dpo" and it.keys.get("objective.label_smoothing"):
        it.note(
            "to do", smoothing, "TRL 1.20 ignores it with DPO's own loss; remove objective.label_smoothing to match"
        )
