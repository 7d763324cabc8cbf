"""A file's settings on their way into a recipe. Each must be accounted for; what nobody takes is unsupported."""

from __future__ import annotations

import fnmatch
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from packtrain.errors import InputError

# A setting that is `unconverted` changes what is trained: the loss, its tokens, or the weights that it changes.
Verdict = Literal["translated", "no effect", "unsupported", "to do", "unconverted"]
# Globs of such settings, in any tool that has them. They count unless they are off.
CHANGING_WHAT_IS_TRAINED = """
    train_on_inputs train_on_prompt train_on_eos train_on_eot roles_to_train mask_history message_field_training*
    *use_dora pissa_* *loftq* *init_lora_weights relora* lisa_* *galore* *apollo* use_badam use_llama_pro use_oft
    unfrozen_parameters freeze_trainable_* freeze_language_model peft_layers_* *target_parameters *rank_pattern
    *alpha_pattern qat.* diffusion* *reward* num_labels kto_* orpo_* simpo_* cpo_* rpo_alpha *desirable_weight
    gamma_beta_ratio pref_ftx pref_bco_weight *label_smoothing* *use_weighting ld_alpha use_dft_loss use_eaft*
    reference_free f_divergence_type ref_model* sync_ref_model kd_* teacher_* lmbda trl.* num_generations use_vllm
    ppo_* --retro-* --mtp-num-layers --moe-shared-expert* --multi-latent-attention --hybrid-*
    use_asft_loss mixture_of_depths reinit_weights use_onebitllms llmcompressor.* *output_router_logits
    lora_exclude_modules expert_parallel_token_capacity
""".split()  # noqa: SIM905


def changes_what_is_trained(name: str, value: Any) -> bool:
    is_as_here = (name.startswith("train_on_eo") and value == "turn") or value in (
        ["assistant"],
        ["gpt"],
        ["gpt", "assistant"],
    )
    is_listed = any(fnmatch.fnmatchcase(name, pattern) for pattern in CHANGING_WHAT_IS_TRAINED)
    return is_listed and bool(value) and not is_as_here


class ForeignSetting(NamedTuple):
    value: Any
    line: int


class Note(NamedTuple):
    verdict: Verdict
    setting: str
    place: str
    text: str


class Table(NamedTuple):
    """What is known of one tool's settings."""

    same: Mapping[str, str]  # those whose value is a recipe key's as it stands
    worked_out: Mapping[str, str]  # those that go into a key in some other way
    no_effect: Iterable[str]  # globs
    on_by_default: Collection[str] = ()  # to turn one of these off has an effect

    @property
    def keys(self) -> dict[str, str]:
        return {**self.same, **self.worked_out}


@dataclass
class Conversion:
    file: str
    settings: dict[str, ForeignSetting]
    table: Table
    keys: dict[str, Any] = field(default_factory=dict)  # of the recipe, dotted
    notes: list[Note] = field(default_factory=list)

    def __contains__(self, name: str) -> bool:
        return name in self.settings

    def place(self, name: str) -> str:
        return f"{self.file}, line {self.settings[name].line}" if name in self else self.file

    def get(self, name: str, default: Any = None) -> Any:
        return self.settings[name].value if name in self else default

    def number(self, name: str, default: Any = None) -> Any:
        if name not in self:
            return default
        try:
            if isinstance(self.get(name), bool) or not math.isfinite(value := float(self.get(name))) or value < 0:
                raise ValueError
        except (TypeError, ValueError):
            raise InputError(f"{self.place(name)}: {name} is {self.get(name)!r}; make it a number") from None
        return int(value) if value.is_integer() else value

    def note(self, verdict: Verdict, name: str, text: str) -> None:
        self.notes.append(Note(verdict, name, self.place(name), text))

    def unsupported(self, name: str, text: str) -> None:
        self.note("unsupported", name, text)

    def unconverted(self, name: str, text: str) -> None:
        self.note("unconverted", name, text)

    def muon(self, name: str) -> None:
        self.keys["optim.kind"] = "muon"
        self.note("to do", name, "check optim.lr: Muon's updates are scaled to AdamW's here, so it takes AdamW's rate")

    def take_the_same(self) -> None:
        for name, key in self.table.same.items():
            if name in self:
                is_text = key in ("model.source", "model.tokenizer", "model.revision", "run.dir", "track.wandb")
                self.keys[key] = str(self.get(name)) if is_text else self.number(name)

    def account_for_the_rest(self) -> None:
        noted = {note.setting for note in self.notes}
        known = self.table.keys
        for name, setting in self.settings.items():
            if name in noted:
                continue
            if name in self.table.on_by_default and setting.value is False:
                self.unsupported(name, "Packtrain cannot turn that off, and the result may differ")
            elif name not in known and changes_what_is_trained(name, setting.value):
                self.unconverted(name, "it changes what is trained, and Packtrain has no such setting")
            elif known.get(name) in self.keys:
                self.note("translated", name, known[name])
            elif name in known:
                self.note("no effect", name, f"with the other settings, {known[name]} is not needed")
            elif any(fnmatch.fnmatchcase(name, pattern) for pattern in self.table.no_effect):
                self.note("no effect", name, "")
            elif setting.value is False:
                self.note("no effect", name, "it is off")
            else:
                self.unsupported(name, "Packtrain has no such setting, and the result may differ without it")
