"""Other tools' launch files as recipes."""

import json
import os
import pkgutil
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from packtrain import InputError, Recipe
from packtrain.model.trained import trained_config
from packtrain.plugins.objectives import load_objective
from packtrain.recipe.length import run_lengths
from packtrain.recipe.schedule import learning_rate
from packtrain.tools import data
from packtrain.tools.convert import axolotl, deepspeed, llama_factory, megatron, trl
from packtrain.tools.convert.command import convert
from packtrain_models.adapters import adapted_projections

SCRIPT = """#!/bin/bash
# --lr 9 isn't used
TP=2; GPUS=${GPUS:-8}
export BATCH=$(( ($GPUS / TP) * 3 ))
STAMP=$(touch {witness})
if [ -n "$BIG" ]; then WARM=50; else WARM=10; fi
MODEL=(
  --num-layers 2 --hidden-size 64 --num-attention-heads 4  # tiny
  --swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope
  --untie-embeddings-and-output-weights --vocab-size 263
)
DATA="--data-path 0.7 /a 0.3 '/b' \\
  --split 90,10,0"
torchrun --nproc_per_node $GPUS --nnodes=2 --master_port 1 pretrain_gpt.py "${MODEL[@]}" $DATA $EXTRA_ARGS \\
  --tensor-model-parallel-size $TP --global-batch-size $BATCH --seq-length=128 --bf16 \\
  --train-iters 100 --lr 1e-3 --min-lr 1e-4 --lr-decay-iters 60 --lr-warmup-iters $WARM --lr-decay-style linear \\
  --attention-dropout 0 --hidden-dropout 0 --reset-attention-mask --log-interval 5 --fp8-format hybrid \\
  --save $OUT/x 2>&1 | tee log
"""


@pytest.fixture
def converted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def converted(name, text, devices=None):
        Path(name).write_text(text)
        recipe, notes = convert(name, devices)
        Path("recipe.yaml").write_text(recipe)
        converted.notes = notes
        doubts = {note.setting for note in notes if note.verdict in ("unsupported", "to do", "unconverted")}
        return Recipe.load("recipe.yaml", ["unconverted=null"]), doubts

    return converted


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_megatron_script_keeps_its_batch_layout_and_schedule_and_is_never_run(converted, tmp_path, ending):
    recipe, doubts = converted("go.sh", SCRIPT.replace("{witness}", str(tmp_path / "ran")).replace("\n", ending))
    assert doubts == {"$WARM", "$EXTRA_ARGS", "--save", "--fp8-format"}
    assert next(note.place for note in converted.notes if note.setting == "--fp8-format") == "go.sh, line 17"
    assert (recipe.batch.global_size, recipe.parallel.tensor, recipe.parallel.data) == (12, 2, 8)
    assert ([each.weight for each in recipe.data.sources], recipe.data.validation) == ([0.7, 0.3], 0.1)
    lengths = run_lengths(recipe.by_phase(), None)
    assert lengths == {1: 60, 61: 100}
    rates = [learning_rate(recipe.at(n).optim, n, lengths[1 if n < 61 else 61]) for n in (5, 10, 35, 60, 61, 100)]
    assert rates == pytest.approx([5e-4, 1e-3, 5.5e-4, 1e-4, 1e-4, 1e-4])
    assert not (tmp_path / "ran").exists()


def test_a_script_is_read_through_placeholders_and_here_documents_but_not_another_languages_text(converted):
    script = """DATA=<Specify path and file prefix>_text
python - <<'PY'
for x in range(3):
    print("it's")
PY
LENGTH=128
sbatch <<EOF
srun python pretrain_gpt.py --num-layers 2 --hidden-size 64 --num-attention-heads 4 --vocab-size 263 \\
  --seq-length ${LENGTH} --global-batch-size 4 --train-iters 9 --data-path /a --tokenizer-model $DATA
EOF
"""
    recipe, doubts = converted("job.sh", script)
    assert (recipe.data.seq_len, recipe.train.iterations) == (128, 9)
    assert not {"$LENGTH", "the script"} & doubts
    assert "the script" in converted("job.sh", "MODEL=<path> (e.g., /357m)\n" + script)[1]


def test_axolotls_file_brings_its_deepspeed_config_and_its_text_stays_text(converted):
    Path("ds.json").write_text(
        json.dumps({"zero_optimization": {"stage": 2, "zero_hpz_partition_size": 8}}, indent="\t")
    )
    settings = {"base_model": "org/model", "sequence_len": 512, "sample_packing": True, "deepspeed": "ds.json"}
    settings |= {"datasets": [{"path": "chat.jsonl", "type": "chat_template", "field_messages": "turns"}]}
    settings |= {"adapter": "lora", "lora_r": 4, "lora_target_linear": True, "lora_dropout": 0.1, "load_in_8bit": False}
    settings |= {"micro_batch_size": 2, "gradient_accumulation_steps": 3, "max_steps": 200, "warmup_ratio": 0.1}
    recipe, doubts = converted("a.yml", yaml.dump(settings | {"wandb_project": "x\nseed: 1 \x1b"}), devices=4)
    assert doubts == {"zero_optimization.zero_hpz_partition_size"}
    assert (recipe.batch.global_size, recipe.parallel.zero, recipe.lora.rank, recipe.optim.warmup) == (24, 2, 4, 20)
    assert (recipe.lora.dropout, recipe.seed, recipe.track.wandb) == (0.1, 42, "x\nseed: 1 \x1b")
    assert recipe.data.sources[0].columns == {"messages": "turns"}
    assert {note.setting for note in converted.notes} >= set(settings)


def test_no_setting_is_called_translated_unless_the_recipe_has_it(converted):
    config = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.8, 0.9], "weight_decay": 0.2}}}
    config |= {"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 70, "warmup_type": "linear"}}}
    Path("ds.json").write_text(json.dumps(config | {"gradient_accumulation_steps": 3, "fp16": {"enabled": True}}))
    settings = {"base_model": "org/model", "datasets": [{"path": "a.jsonl", "type": "completion"}], "max_steps": 50}
    settings |= {"deepspeed": "ds.json", "learning_rate": 0.01, "lr_scheduler": "cosine", "sample_packing": True}
    settings |= {"gradient_accumulation_steps": 3, "lora_r": 8, "rl_beta": 0.3}
    recipe, doubts = converted("a.yml", yaml.dump(settings), devices=2)
    optim, verdicts = recipe.optim, {note.setting: note.verdict for note in converted.notes}
    assert (optim.lr, optim.betas, optim.weight_decay, optim.schedule) == (0.01, (0.8, 0.9), 0.2, "linear")
    assert (recipe.train.precision, recipe.train.iterations, recipe.batch.global_size) == ("fp16", 50, 6)
    assert doubts == {"scheduler.params.total_num_steps"}
    assert {verdicts[name] for name in ("lr_scheduler", "lora_r", "rl_beta")} == {"no effect"}


def test_llama_factorys_file_finds_its_datasets(converted):
    Path("data").mkdir()
    entry = {"file_name": "p.json", "columns": {"prompt": "q", "chosen": "good", "rejected": "bad"}}
    Path("data/dataset_info.json").write_text(json.dumps({"mine": entry}))
    text = "model_name_or_path: org/model\nstage: dpo\npref_beta: 0.2\ndataset: mine, other\nlora_target: q_proj,v_proj"
    recipe, doubts = converted("f.yaml", text, devices=1)
    assert doubts == {"dataset", "packing", "columns.query"}
    assert (recipe.objective.beta, recipe.lora.targets) == (0.2, ("q_proj", "v_proj"))
    assert (recipe.data.sources[0].columns, recipe.train.epochs, recipe.optim.schedule) == (
        entry["columns"],
        3,
        "linear",
    )


def test_a_deepspeed_config_alone_says_what_it_lacks(converted):
    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 4, "gradient_clipping": "auto"}
    config |= {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}, "bf16": {"enabled": True}}
    recipe, doubts = converted("ds.json", json.dumps(config), devices=3)
    assert doubts == {"model.source", "data.sources", "train.epochs"}
    assert (recipe.batch.global_size, recipe.memory.offload, recipe.train.precision) == (24, True, "bf16")


@pytest.mark.parametrize(
    ("text", "doubt", "expected"),
    [
        ("base_model: x\nmax_steps: 1000\nwarmup_steps: 0.05", None, {"optim.warmup": 50}),
        ("base_model: x\nmax_steps: 9000", None, {"optim.warmup": 100}),
        ("base_model: x\nmax_steps: 99\nwarmup_steps: 0\nwarmup_ratio: 0.5", None, {"optim.warmup": 0}),
        ("base_model: x\nmax_steps: 99\nwarmup_ratio: 0.1\nsaves_per_epoch: 4", None, {"checkpoint.every": 25}),
        ("base_model: x\nwarmup_ratio: 0.1\nevals_per_epoch: 4", None,
         {"optim.warmup": 0.1, "train.validate_every": 0.25, "checkpoint.every": "epoch"}),
        ("base_model: x\nnum_epochs: 2\nsaves_per_epoch: 1\neval_strategy: epoch", None,
         {"checkpoint.every": 0.5, "train.validate_every": "epoch"}),
        ("model_name_or_path: x\nsave_strategy: epoch\neval_steps: 0.2\nval_size: 0.1\nearly_stopping_steps: 3\n"
         "dataset: a",
         "dataset", {"checkpoint.every": "epoch", "train.validate_every": 0.2, "train.patience": 3}),
        ("base_model: x\nval_set_size: 0.1\nearly_stopping_patience: 2\ndatasets: [{path: a.txt, type: completion}]",
         None, {"train.patience": 2}),
        ("base_model: x\nearly_stopping_patience: 2", "early_stopping_patience", {"train.patience": None}),
        ("base_model: x\nadapter: lora\nlora_dropout: 0.1\nlora_target_modules: [lm_head]", "lora_dropout",
         {"lora.dropout": None}),
        ("base_model: x\nadapter: lora\nlora_dropout: 0.1\nlora_model_dir: a", None, {"lora.dropout": None}),
        ("base_model: x\nadapter: lora\nlora_target_modules: [q_proj]\nlora_target_parameters: [experts.down_proj]",
         None, {"lora.targets": ["q_proj", "experts.down_proj"]}),
        ("base_model: x\nfsdp_version: 2\nfsdp_config: {offload_params: true, activation_checkpointing: true}", None,
         {"parallel.zero": 3, "memory.offload": True, "memory.recompute": "full"}),
        ("base_model: x\nfsdp: [auto_wrap]\nfsdp_config: {fsdp_sharding_strategy: SHARD_GRAD_OP}", None,
         {"parallel.zero": 2}),
        ("base_model: x\nplugins: [axolotl.integrations.liger.LigerPlugin]\nexpert_parallel_size: 2", None,
         {"parallel.expert": 2}),
        ("base_model: x\nunfrozen_parameters: [^model.language_model.*, ^lm_head.*]", None, {"model.freeze": []}),
        ("base_model: x\npretraining_dataset: team/web\ntrain_on_inputs: true", "pretraining_dataset", {}),
        ("base_model: x\ndatasets: [{path: a, type: chat_template, message_property_mappings: {role: from}}]",
         None, {}),
        ("base_model: x\ndatasets: [{path: a, type: chat_template, message_property_mappings: {role: who}}]",
         "datasets", {}),
        ("base_model: x\ndatasets: [{path: a, type: chat_template, roles: {user: [gpt]}}]", "datasets", {}),
        ("base_model: x\ndatasets: [{path: a, type: alpaca}, {path: b, type: chat_template}]", "datasets",
         {"data.chat_template": None}),
        ("base_model: x\nadapter: lora\nlora_target_modules: [self_attn.q_proj]", None,
         {"lora.targets": ["self_attn.q_proj"]}),
        ("base_model: x\nadapter: lora\nlora_target_modules: [qkv_proj]", None, {"lora.targets": ["qkv_proj"]}),
        ("base_model: x\nadapter: lora\nlora_target_modules: [v_proj, lm_head]", None,
         {"lora.targets": ["v_proj", "lm_head"]}),
        ("base_model: x\nadapter: qlora\nload_in_4bit: true\nlora_modules_to_save: [lm_head]",
         "bnb_config_kwargs.bnb_4bit_use_double_quant", {"model.quantize": "nf4", "lora.modules_to_save": ["lm_head"]}),
        ("base_model: x\nload_in_4bit: true", "load_in_4bit", {"model.source": "x"}),
        ("base_model: x\ncontext_parallel_size: 2\nactivation_offloading: true", None,
         {"parallel.context": 2, "memory.offload_activations": True}),
        ("base_model: x\nadapter: lora\nlora_r: 4\nlora_alpha: 3\npeft_use_rslora: true", None,
         {"lora.alpha": 3, "lora.rank_stabilized": True}),
        ("base_model: x\nadapter: lora\nlora_r: 0", "lora_r", {"lora.targets": ["q_proj", "v_proj"]}),
        ("base_model: x\ntensor_parallel_size: 2\nmicro_batch_size: 3", None, {"batch.global_size": 6}),
        ("base_model: x\nbatch_size: 7\nmicro_batch_size: 3", None, {"batch.global_size": 24}),
        ("base_model: x\nrl: dpo\nrl_beta: 0.3\ntrl: {beta: 0.2}", None, {"objective.beta": 0.2, "data.seq_len": 1024}),
        ("base_model: x\nresume_from_checkpoint: out/7", "resume_from_checkpoint", {"data.overlong": "drop"}),
        ("train_batch_size: 3", "parallel.data", {"parallel.data": 3}),
        ("model_name_or_path: x\ngradient_accumulation_steps: 4", None, {"batch.global_size": 128, "lora.alpha": 16}),
        ("model_name_or_path: x\nstage: dpo\ncutoff_len: 256", None, {"data.seq_len": 512}),
        ("model_name_or_path: x\nadapter_name_or_path: a\nlora_rank: 2", None, {"lora.rank": None, "lora.targets": []}),
        ("model_name_or_path: x\nadapter_name_or_path: a,b", "adapter_name_or_path", {"lora.source": None}),
        ("model_name_or_path: x\nenable_thinking: false", "enable_thinking", {}),
        ("model_name_or_path: x\nbeta: 0.05\nmax_length: 768", "objective.kind",
         {"objective.kind": "dpo", "lora.rank": None}),
    ],
)  # fmt: skip
def test_a_setting_means_the_same_or_is_named(converted, text, doubt, expected):
    recipe, doubts = converted("a.yml", text, devices=4)
    assert {key: recipe.by_key().get(key) for key in expected} == expected
    assert doubts - {"data.sources", "model.source", "train.epochs", "packing", "sample_packing", "warmup_steps"} == {
        doubt
    } - {None}


def test_interleaved_datasets_keep_their_shares(converted):
    text = "model_name_or_path: x\ndataset: a,b\nmix_strategy: interleave_over\ninterleave_probs: 0.8,0.2"
    recipe, doubts = converted("a.yml", text)
    assert ([source.weight for source in recipe.data.sources], "mix_strategy" in doubts) == ([0.8, 0.2], True)


@pytest.mark.parametrize("seed", range(12))
def test_the_batch_every_rate_and_lora_are_those_that_trl_and_transformers_work_out(converted, seed):
    from transformers import get_scheduler
    from trl import DPOConfig, ModelConfig, SFTConfig, get_peft_config

    draw = random.Random(seed)

    def some(**choices):
        return {key: draw.choice(values) for key, values in choices.items() if draw.random() < 0.6}

    schedules = ["linear", "cosine", "constant", "constant_with_warmup", "cosine_with_min_lr"]
    trainer = some(learning_rate=[3e-4], warmup_steps=[3, 0.1], lr_scheduler_type=schedules, beta=[0.2])
    trainer |= some(per_device_train_batch_size=[3], gradient_accumulation_steps=[5]) | {"max_steps": 23}
    if trainer.get("lr_scheduler_type") == "cosine_with_min_lr":
        trainer["lr_scheduler_kwargs"] = {"min_lr_rate": 0.2}
    lora = some(lora_r=[4], lora_alpha=[7], use_rslora=[True], lora_target_modules=[["k_proj"]]) | {"use_peft": True}
    recipe, _ = converted("a.yaml", yaml.dump({"model_name_or_path": "x", **trainer, **lora}), devices=2)

    theirs = (DPOConfig if "beta" in trainer else SFTConfig)("out", use_cpu=True, **trainer)
    optimizer, rates = torch.optim.SGD([torch.zeros(1)], theirs.learning_rate), []
    schedule = get_scheduler(
        theirs.lr_scheduler_type, optimizer, theirs.get_warmup_steps(23), 23, theirs.lr_scheduler_kwargs or {}
    )
    for _ in range(23):
        rates += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    assert [learning_rate(recipe.optim, n, 23) for n in range(1, 24)] == pytest.approx(rates, rel=1e-12)
    assert recipe.batch.global_size == 2 * theirs.per_device_train_batch_size * theirs.gradient_accumulation_steps
    peft = get_peft_config(ModelConfig(**lora))
    assert (recipe.lora.rank, recipe.lora.alpha) == (peft.r, peft.lora_alpha)
    assert bool(recipe.lora.rank_stabilized) == peft.use_rslora
    assert (recipe.lora.dropout or 0) == (0 if getattr(theirs, "disable_dropout", False) else peft.lora_dropout)
    assert recipe.lora.targets == tuple(lora.get("lora_target_modules", ("q_proj", "v_proj")))


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("a.sh", "x\npython a.py --seq-length 1 'oops", r"a\.sh, line 2: a quote"),
        ("a.sh", 'x\npython a.py --seq-length 1 "oops', r"a\.sh, line 2: a quote"),
        pytest.param("a.sh", "x --seq-length 1" + " && x" * 5000, r"a\.sh nests", id="deep"),
        ("a.sh", "\npython a.py --seq-length long", r"a\.sh, line 2: --seq-length is 'long'"),
        ("a.sh", "A=--seq-length\n" + "A=$A$A\n" * 40, r"a\.sh, line 18: A grows"),
        ("a.yml", "base_model: x\ndatasets: 3", r"a\.yml, line 2: datasets must"),
        ("a.json", '{"train_batch_size": 3', r"a\.json, line 1"),
        ("a.yml", "model_name_or_path: x\nbeta: 0\nnum_generations: many", r"a\.yml, line 3: num_generations is"),
        ("a.yml", "hello: 1", "is no Megatron"),
    ],
)
def test_bad_input_is_named_with_its_line(converted, name, text, problem):
    with pytest.raises(InputError, match=problem):
        converted(name, text)


def test_a_megatron_script_with_experts_becomes_a_qwen3_moe_with_its_balancing(converted):
    experts = "--num-experts 16 --moe-router-topk 4 --moe-ffn-hidden-size 24 --qk-layernorm --moe-grouped-gemm"
    experts += " --expert-model-parallel-size 4 --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 1e-2"
    recipe, doubts = converted("go.sh", SCRIPT.replace("--fp8-format hybrid", experts))
    config = trained_config(recipe)
    assert doubts == {"$WARM", "$EXTRA_ARGS", "--save"}
    assert (config.model_type, config.routers[0][2:4], recipe.parallel.expert) == ("qwen3_moe", (16, 4), 4)
    assert (config.balance, recipe.moe.weight) == ("sample", 0.01)
    assert config.parameters["model.layers.0.mlp.experts.down_proj"].shape == (16, 64, 24)


def test_the_manual_has_the_tables_that_convert_goes_by():
    sections = (Path(__file__).parents[2] / "docs/migrating.md").read_text().split("\n## ")[1:]
    tools = [megatron.TABLE], [deepspeed.TABLE], [axolotl.TABLE, llama_factory.TABLE, trl.TABLE]
    for section, tables in zip(sections, tools, strict=True):
        rows = [
            [re.findall("`(.+?)`", cell) for cell in row.split("|")[1:]]
            for row in section.partition("\n### ")[0].split("\n")
            if "| `" in row
        ]
        for column, table in enumerate(tables, 1):
            assert {name: row[0][0] for row in rows for name in row[column]} == table.keys


def test_the_recipe_is_printed_in_utf_8_whatever_the_locale(tmp_path):
    (tmp_path / "a.yml").write_bytes(
        "base_model: org/model\ndatasets: [{path: größe.jsonl, type: completion}]".encode()
    )
    command = [sys.executable, "-m", "packtrain", "convert", tmp_path / "a.yml"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert yaml.safe_load(printed)["data"]["sources"][0]["path"] == "größe.jsonl"


def test_muon_and_rates_by_group_carry_over(converted):
    settings = (
        "base_model: x\ndatasets: [{path: a.jsonl}]\nlearning_rate: 0.001\nembedding_lr: 0.0001\noptimizer: muon\n"
    )
    optim = converted(
        "a.yml", f"{settings}max_steps: 3\nadapter: lora\nloraplus_lr_ratio: 16\nlora_modules_to_save: [embed_tokens]"
    )[0].optim
    assert (optim.kind, [each.lr_scale for each in optim.groups]) == ("muon", pytest.approx([0.1, 16]))


AXOLOTL = "base_model: x\ndatasets: [{path: a.jsonl}]\nmicro_batch_size: 1\n"
FACTORY = "model_name_or_path: x\ndataset: a\nfinetuning_type: lora\n"
TRL = "model_name_or_path: x\ndataset_name: team/a\n"


@pytest.mark.parametrize(
    ("text", "setting"),
    [
        (f"{AXOLOTL}rl: ebft", "rl"),
        (f"{AXOLOTL}rl: simpo", "cpo_alpha"),
        (f"{AXOLOTL}rl: dpo\ndpo_loss_type: [sigmoid, ipo]", "dpo_loss_type"),
        (f"{AXOLOTL}rl: kto\nadapter: lora\nlora_model_dir: a", "rl"),
        (f"{AXOLOTL}orpo_alpha: 0.1", "orpo_alpha"),
        (f"{AXOLOTL}reward_model: true\nnum_labels: 2", "num_labels"),
        (f"{AXOLOTL}plugins: [mine.LossPlugin]", "plugins"),
        (f"{AXOLOTL}unfrozen_parameters: [^model.language_model.*]", "unfrozen_parameters"),
        (f"{FACTORY}stage: ppo", "stage"),
        (f"{FACTORY}stage: dpo\npref_loss: hinge", "pref_loss"),
        (f"{FACTORY}stage: kto\npref_ftx: 0.1", "pref_ftx"),
        (f"{FACTORY}stage: kto\nkto_chosen_weight: 0", "kto_chosen_weight"),
        (f"{FACTORY}output_dir: llama-orpo", "objective.kind"),
        (f"{AXOLOTL}model_type: AutoModelForSequenceClassification", "model_type"),
        (f"{AXOLOTL}train_on_inputs: true", "train_on_inputs"),
        (f"{AXOLOTL}adapter: lora\npeft_use_dora: true", "peft_use_dora"),
        (f"{FACTORY}stage: sft\ntrain_on_prompt: true", "train_on_prompt"),
        (f"{FACTORY}stage: sft\nuse_dora: true", "use_dora"),
        (f"{TRL}loss_type: hinge", "loss_type"),
        (f"{TRL}cpo_alpha: 0.5", "loss_type"),
        (f"{TRL}loss_type: simpo", "cpo_alpha"),
        (f"{TRL}loss_type: simpo\ncpo_alpha: 0\nalpha: 0.5", "alpha"),
        (f"{TRL}num_generations: 4\nloss_type: sapo", "loss_type"),
        (f"{TRL}num_generations: 4\ntop_p: 0.9", "top_p"),
        (f"{TRL}num_generations: 4\nnum_iterations: 2", "num_iterations"),
        (f"{TRL}num_generations: 4\nimportance_sampling_level: sequence", "importance_sampling_level"),
        (f"{AXOLOTL}rl: grpo\ntrl: {{mask_truncated_completions: true}}", "trl.mask_truncated_completions"),
        (f"{TRL}desirable_weight: 1.0\nloss_type: apo_zero_unpaired", "loss_type"),
        (f"{TRL}output_dir: llama-bco", "objective.kind"),
        (f"{TRL}output_dir: llama-reward\nbeta: 0.1", "objective.kind"),
        (f"{TRL}completion_only_loss: false", "completion_only_loss"),
    ],
)
def test_a_recipe_that_would_train_something_else_does_not_load_as_printed(converted, text, setting):
    converted("a.yml", text)
    with pytest.raises(InputError, match=f"would train something else .*{setting}: .*remove this key"):
        Recipe.load("recipe.yaml")


@pytest.mark.parametrize(("value", "status"), [("true", 2), ("false", 0)])
def test_the_command_fails_only_where_such_a_setting_is_on(packtrain, value, status):
    Path("a.yml").write_text(f"{AXOLOTL}train_on_inputs: {value}")
    found, recipe, _ = packtrain("convert", "a.yml")
    assert (found, "unconverted" in yaml.safe_load(recipe)) == (status, bool(status))


def test_trls_grpo_config_becomes_a_recipe_with_rollouts(converted):
    settings = """output_dir: runs/my-grpo
per_device_train_batch_size: 6
gradient_accumulation_steps: 4
num_generations: 12
max_prompt_length: 200
max_completion_length: 77
reward_funcs: [accuracy, format]
reward_weights: [1.0, 0.2]
loss_type: cispo
epsilon_high: 5.0
scale_rewards: false
temperature: 0.7
top_p: 1.0
beta: 0
use_vllm: true
vllm_gpu_memory_utilization: 0.3
"""
    recipe, doubts = converted("grpo.yaml", TRL + settings, devices=2)
    rollouts, objective = recipe.rollouts, recipe.objective
    assert (rollouts.group, rollouts.max_tokens, rollouts.scale_rewards) == (12, 77, "none")
    assert (objective.kind, objective.loss, objective.clip, objective.temperature) == ("policy", "cispo", (0.2, 4), 0.7)
    assert (recipe.batch.global_size, recipe.data.seq_len, recipe.optim.lr) == (4, 277, 1e-6)
    assert (recipe.sampler.engine, recipe.sampler.shared, recipe.sampler.max_staleness) == ("vllm", True, 0)
    assert doubts == {"objective.kind", "reward_funcs", "reward_weights"}
    assert "accuracy + 0.2 x format" in next(note.text for note in converted.notes if note.setting == "reward_funcs")
    assert Recipe.load("recipe.yaml") == recipe


def test_axolotls_grpo_config_becomes_a_recipe_with_rollouts(converted):
    settings = """rl: grpo
sequence_len: 300
gradient_accumulation_steps: 8
vllm: {host: localhost, tensor_parallel_size: 2}
trl:
  beta: 0.001
  num_generations: 4
  max_completion_length: 100
  reward_funcs: [my.rewards.is_right]
  loss_type: grpo
  importance_sampling_level: sequence
  epsilon: 0.0003
  use_vllm: true
"""
    recipe, doubts = converted("a.yml", AXOLOTL + settings, devices=1)
    assert (recipe.rollouts.reward, recipe.batch.global_size, recipe.data.seq_len) == ("my.rewards:is_right", 2, 400)
    assert (recipe.objective.loss, recipe.objective.beta, recipe.objective.clip) == ("gspo", 0.001, (0.0003, 0.0003))
    assert (recipe.sampler.shared, recipe.sampler.tensor) == (False, 2)
    assert doubts - {"warmup_steps"} == {"trl.reward_funcs", "trl.use_bias_correction_kl"}


@pytest.mark.parametrize(
    ("text", "objective", "dropout"),
    [
        (f"{AXOLOTL}rl_beta: 0.3", {}, 0.2),
        (f"{AXOLOTL}rl: grpo", {"kind": "policy", "loss": "dapo", "clip": (0.2, 0.2)}, 0.2),
        (f"{AXOLOTL}rl: ipo\ndpo_label_smoothing: 0.1", {"kind": "dpo", "loss": "ipo"}, None),
        (f"{AXOLOTL}rl: dpo\ndpo_loss_type: [ipo]", {"kind": "dpo", "loss": "ipo"}, None),
        (f"{AXOLOTL}rl: dpo\ndpo_label_smoothing: 0.1", {"kind": "dpo", "label_smoothing": 0.1}, None),
        (f"{AXOLOTL}rl: orpo\norpo_alpha: 0.3", {"kind": "orpo", "beta": 0.3}, None),
        (f"{AXOLOTL}rl: orpo\norpo_alpha: 0.3\nrl_beta: 0.4", {"kind": "orpo", "beta": 0.4}, None),
        (f"{AXOLOTL}rl: simpo\ncpo_alpha: 0\nsimpo_gamma: 0", {"kind": "simpo", "beta": 0.1, "gamma": 0}, None),
        (f"{AXOLOTL}rl: kto\nkto_undesirable_weight: 2", {"kind": "kto", "undesirable_weight": 2}, None),
        (f"{AXOLOTL}reward_model: true\nnum_labels: 1\ncenter_rewards_coefficient: 0.01\n"
         "model_type: AutoModelForSequenceClassification", {"kind": "reward", "center": 0.01}, None),
        (f"{FACTORY}stage: sft\npref_loss: orpo\nsimpo_gamma: 1", {}, 0.2),
        (f"{FACTORY}stage: rm", {"kind": "reward"}, 0.2),
        (f"{FACTORY}stage: kto\nkto_chosen_weight: 3", {"kind": "kto", "desirable_weight": 3}, None),
        (f"{FACTORY}stage: dpo\ndpo_label_smoothing: 0.1", {"kind": "dpo", "label_smoothing": 0.1}, None),
        (f"{FACTORY}stage: dpo\npref_loss: ipo", {"kind": "dpo", "loss": "ipo"}, None),
        (f"{FACTORY}stage: dpo\npref_loss: orpo", {"kind": "orpo", "lm_loss_on": "answer"}, None),
        (f"{FACTORY}stage: dpo\npref_loss: simpo\nsimpo_gamma: 1", {"kind": "simpo", "beta": 0.1, "gamma": 1}, None),
        (f"{TRL}loss_type: [ipo]\ndisable_dropout: false", {"kind": "dpo", "loss": "ipo"}, 0.2),
    ],
)  # fmt: skip
def test_a_method_keeps_its_settings_and_the_dropout_that_its_trainer_applies(converted, text, objective, dropout):
    lora = "adapter: lora" if text.startswith(AXOLOTL) else "use_peft: true" if text.startswith(TRL) else ""
    converted("a.yml", f"{text}\n{lora}\nlora_dropout: 0.2")
    recipe = Recipe.load("recipe.yaml")
    assert (recipe.objective.model_dump(exclude_defaults=True), recipe.lora.dropout) == (objective, dropout)


@pytest.mark.filterwarnings("ignore:.*experimental")
@pytest.mark.parametrize(
    ("kind", "config", "settings"),
    [
        ("kto", "trl:KTOConfig", {"desirable_weight": 1.5}),
        ("kto", "trl:KTOConfig", {"output_dir": "llama-kto", "beta": 0.3}),
        ("orpo", "trl.experimental.orpo:ORPOConfig", {"output_dir": "llama-orpo"}),
        ("simpo", "trl.experimental.cpo:CPOConfig", {"loss_type": "simpo", "cpo_alpha": 0, "label_smoothing": 0.1}),
        ("reward", "trl:RewardConfig", {"center_rewards_coefficient": 0.01}),
    ],
)
def test_a_preference_method_gets_the_defaults_of_trls_config(converted, kind, config, settings):
    lora = {"use_peft": True, "lora_task_type": "SEQ_CLS" if kind == "reward" else "CAUSAL_LM"}
    converted("a.yml", TRL + yaml.dump(settings | lora))
    recipe = Recipe.load("recipe.yaml")
    theirs = pkgutil.resolve_name(config)(use_cpu=True, **settings)
    arguments = load_objective(recipe.objective).arguments
    names = {"gamma": "simpo_gamma", "center": "center_rewards_coefficient"}
    assert (recipe.objective.kind, recipe.optim.lr) == (kind, theirs.learning_rate)
    assert arguments == {key: getattr(theirs, names.get(key, key)) for key in arguments}
    assert {names.get(key, key) for key in arguments} >= settings.keys() - {"output_dir", "loss_type", "cpo_alpha"}
    assert recipe.data.seq_len == theirs.max_length * (1 if kind == "kto" else 2)
    assert bool(recipe.lora.dropout) != theirs.disable_dropout


def test_alpaca_records_are_trained_in_alpacas_prompt(converted):
    records = [
        {"instruction": "Add.", "input": "1 2", "output": "3"},
        {"instruction": "Hi.", "input": "", "output": "Yo"},
    ]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    recipe, _ = converted("a.yml", f"{AXOLOTL}chat_template: llama3\noutput_dir: out")
    recipe = recipe.override({"model": {"preset": "tiny", "tokenizer": "bytes"}})
    batch = data.whole_batch(*data.global_batch(recipe, 1))
    text = bytes(token % 256 for token in batch.input_ids.flatten().tolist()).decode()  # the end token becomes 0
    task, request = (
        "Below is an instruction that describes a task",
        "Write a response that appropriately completes the request.",
    )
    context = "paired with an input that provides further context"
    assert f"{task}, {context}. {request}\n\n### Instruction:\nAdd.\n\n### Input:\n1 2\n\n### Response:\n3\0" in text
    assert f"{task}. {request}\n\n### Instruction:\nHi.\n\n### Response:\nYo\0" in text
    assert sorted(batch.labels[batch.labels >= 0].tolist()) == [*b"3Yo", 256, 256]


@pytest.mark.parametrize("prefix", ["model.language_model.", "language_model.model.", r"model\.language_model\."])
def test_targets_in_a_multimodal_models_names_select_its_text_layers(converted, prefix):
    recipe, _ = converted(
        "a.yml", f"{AXOLOTL}adapter: lora\nlora_target_modules: '{prefix}layers.1.self_attn.(q|v)_proj'"
    )
    config = trained_config(recipe.override({"model": {"preset": "tiny"}}))
    assert adapted_projections(config) == [f"model.layers.1.self_attn.{each}_proj" for each in "qv"]


@pytest.mark.parametrize(("most", "is_named"), [(2, True), (3, False)])
def test_max_samples_cuts_a_hub_dataset_and_is_named_for_a_longer_file(converted, most, is_named):
    Path("data").mkdir()
    Path("data/a.json").write_text(json.dumps([{"text": "x"}] * 3))
    Path("data/dataset_info.json").write_text(json.dumps({"a": {"file_name": "a.json"}, "b": {"hf_hub_url": "team/b"}}))
    recipe, doubts = converted("a.yml", f"model_name_or_path: x\ndataset: a,b\nmax_samples: {most}")
    assert (recipe.data.sources[1].split, "max_samples" in doubts) == (f"train[:{most}]", is_named)
