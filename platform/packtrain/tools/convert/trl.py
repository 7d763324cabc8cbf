"""The YAML files of TRL's scripts and of the alignment handbook. They do not say which script they are for."""

from __future__ import annotations

from typing import Any

from packtrain.errors import InputError
from packtrain.tools.convert import grpo, hf_trainer, objectives
from packtrain.tools.convert.conversion import Conversion, Table, Verdict

TABLE = Table(
    same=hf_trainer.SAME
    | {
        "model_name_or_path": "model.source",
        "model_revision": "model.revision",
        **dict.fromkeys(("max_seq_length", "max_length"), "data.seq_len"),  # the later one counts
        "lora_r": "lora.rank",
        "beta": "objective.beta",
        "label_smoothing": "objective.label_smoothing",
        "simpo_gamma": "objective.gamma",
        "desirable_weight": "objective.desirable_weight",
        "undesirable_weight": "objective.undesirable_weight",
        "center_rewards_coefficient": "objective.center",
    },
    worked_out=hf_trainer.WORKED_OUT
    | {
        **dict.fromkeys(("dataset_name", "dataset_config", "dataset_train_split", "datasets"), "data.sources"),
        "dataset_mixture.datasets": "data.sources",
        "dataset_mixture.test_split_size": "data.validation",
        "chat_template": "data.chat_template",
        **dict.fromkeys(("per_device_train_batch_size", "packing"), "batch.global_size"),
        "num_train_epochs": "train.epochs",
        "lr_scheduler_type": "optim.schedule",
        **dict.fromkeys(("use_peft", "lora_target_modules"), "lora.targets"),
        "lora_modules_to_save": "lora.modules_to_save",
        **dict.fromkeys(("load_in_4bit", "bnb_4bit_quant_type"), "model.quantize"),
        "use_rslora": "lora.rank_stabilized",
        "disable_dropout": "lora.dropout",
        **dict.fromkeys(("loss_type", "lora_task_type"), "objective.kind"),
    },
    no_effect=[
        *hf_trainer.NO_EFFECT,
        *"""dtype torch_dtype dataset_num_proc do_eval padding_free precompute_ref_log_probs
        average_tokens_across_devices completion_only_loss""".split(),  # noqa: SIM905
    ],
    on_by_default=("average_tokens_across_devices",),
)
_ITS_OWN = ("dataset_name", "datasets", "dataset_mixture", "dataset_mixer", "max_length", "max_seq_length", "beta")
_OF_DPO = ("beta", "max_prompt_length", "precompute_ref_log_probs")
# A setting that only one script has.
_SCRIPT_OF = {
    **dict.fromkeys(grpo.OWN_NAMES, "grpo"),
    **dict.fromkeys(("desirable_weight", "undesirable_weight"), "kto"),
    **dict.fromkeys(("cpo_alpha", "simpo_gamma"), "cpo"),
    "center_rewards_coefficient": "reward",
}
_LM_LOSSES = ("nll", "chunked_nll")
# Each script's methods by `loss_type`, of which the first is its default. CPO's own default is not built in.
_METHODS = {
    "sft": dict.fromkeys(_LM_LOSSES, objectives.LM),
    "dpo": {"sigmoid": objectives.DPO, "ipo": objectives.IPO},
    "kto": {"kto": objectives.KTO},
    "orpo": {"orpo": objectives.ORPO},
    "cpo": {"simpo": objectives.SIMPO},
    "reward": {"reward": objectives.REWARD},
    "grpo": {"grpo": objectives.POLICY},
}
_RATES = {"sft": 2e-5, "reward": 1e-4}


def is_trl_file(settings: dict[str, Any]) -> bool:
    """Return whether a file with `model_name_or_path` is TRL's, and not LLaMA-Factory's, which has that key too."""
    names = {name.partition(".")[0] for name in settings}
    return bool(names & {*_ITS_OWN, *_SCRIPT_OF, "use_peft"}) and not names & {
        "stage",
        "finetuning_type",
        "cutoff_len",
    }


def convert_file(it: Conversion, devices: int | None) -> Conversion:
    loss = it.get("loss_type")
    loss = loss[0] if isinstance(loss, list) and len(loss) == 1 else loss
    kind = _script(it, loss)
    it.note("to do", "objective.kind", f"the file does not name its script, and is taken to be for {kind}.py")
    it.keys |= {
        "data.seq_len": 1024,
        "data.overlong": "drop" if kind == "reward" else "truncate",
        "memory.recompute": "full",
        "lora.rank": 16,
        "lora.alpha": 32,
        "lora.dropout": 0.05,
    }
    it.keys |= {} if it.get("bf16") is False else {"train.precision": "bf16"}
    dialect = hf_trainer.Dialect(lr=_RATES.get(kind, 1e-6))
    hf_trainer.convert_trainer(it, dialect, devices, devices or 1, bool(it.get("packing")))
    if it.get("use_peft"):
        targets = it.get("lora_target_modules", ["q_proj", "v_proj"])
        hf_trainer.lora(it, targets, "use_rslora")
        if it.get("lora_modules_to_save"):
            it.keys["lora.modules_to_save"] = it.get("lora_modules_to_save")
    if it.get("load_in_4bit"):
        hf_trainer.four_bits(it, "load_in_4bit", ("bnb_4bit_quant_type", "nf4"))
    _method(it, kind, loss)
    hf_trainer.settle_lora(it)
    if it.get("completion_only_loss") is False:
        it.unconverted("completion_only_loss", "it trains the prompts too, and Packtrain trains only the answers")
    if kind == "sft":
        verdicts: dict[Any, Verdict] = {True: "no effect", False: "unconverted"}  # left out, the data decides
        verdict = verdicts.get(it.get("assistant_only_loss"), "unsupported")
        it.note(verdict, "assistant_only_loss", "of a conversation, Packtrain trains only the answers")
    hf_trainer.template(it, "chat_template")
    hf_trainer.held_out(it, "dataset_mixture.test_split_size")
    if kind == "grpo":
        grpo.convert_rollouts(it)
    if sources := _sources(it):
        it.keys["data.sources"] = sources
    return it


def _script(it: Conversion, loss: Any) -> str:
    """Return the script that the file is for. Those of KTO, ORPO and reward models need no setting of their own."""
    named = objectives.method_in_names(it)
    has_dpos_settings = any(name in it for name in _OF_DPO)
    if own := next((script for name, script in _SCRIPT_OF.items() if name in it), None):
        script = own
    elif loss in ("kto", "simpo"):
        script = "kto" if loss == "kto" else "cpo"
    elif loss is not None:
        script = "sft" if loss in (*_LM_LOSSES, "dft") and not has_dpos_settings else "dpo"
    elif named and named.method in ("kto", "orpo"):
        script = named.method
    elif has_dpos_settings:
        script = "dpo"
    else:
        is_reward = it.get("lora_task_type") == "SEQ_CLS" or (named and named.method == "reward")
        script = "reward" if is_reward else "sft"
    if named and named.method not in (script, loss):
        problem = (
            "and the file has no num_generations" if named.method == "grpo" else f"but its settings suggest {script}"
        )
        it.unconverted("objective.kind", f"the name {named.name} suggests {named.method}, {problem}")
    return script


def _method(it: Conversion, script: str, loss: Any) -> None:
    methods = _METHODS[script]
    if script == "grpo" or loss is None:  # GRPO's losses are converted with its rollouts
        loss = "CPO's sigmoid loss" if script == "cpo" else next(iter(methods))
    objectives.convert_method(it, "loss_type", str(loss), methods)
    objectives.check_as_trl_trains(it, "label_smoothing", it.get("disable_dropout", script != "grpo"))
    task = "SEQ_CLS" if script == "reward" else "CAUSAL_LM"
    if it.get("use_peft") and it.get("lora_task_type", "CAUSAL_LM") != task:
        it.unconverted("lora_task_type", f"the recipe trains what {task} does for {script}.py")
    if script == "cpo" and it.get("alpha"):
        it.unconverted("alpha", "AlphaPO's reward is not built in; write it as an objective of your own")


def _sources(it: Conversion) -> list[dict[str, Any]]:
    name = "dataset_mixture.datasets" if "dataset_mixture.datasets" in it else "datasets"
    single = {"id": it.get("dataset_name"), "config": it.get("dataset_config"), "split": it.get("dataset_train_split")}
    entries = it.get(name, [single] if "dataset_name" in it else [])
    if not isinstance(entries, list) or not all(isinstance(each, dict) for each in entries):
        raise InputError(f"{it.place(name)}: {name} must be a list of mappings")
    ours = {"id": "hub", "path": "hub", "config": "config", "name": "config", "split": "split"}
    for entry in entries:
        rest = [key for key, value in entry.items() if key not in (*ours, "columns") and (key, value) != ("weight", 1)]
        if rest:
            text = f"{entry.get('id') or entry.get('path')}: not translated: {', '.join(rest)}; all of it is trained"
            it.unsupported(name, text)
    return [{ours[key]: value for key, value in entry.items() if key in ours and value} for entry in entries]
