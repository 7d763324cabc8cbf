"""The models, runs and files on which `benchmarks.commands` times the commands."""

import json
import random
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import packtrain
from benchmarks.data import write_corpus
from packtrain.model.files import local_folder
from packtrain_models.families.presets import PRESETS
from tests.support.made_up import record, run_folder

DENSE = "HuggingFaceTB/SmolLM2-135M-Instruct"
# It has 230 million parameters in 6,219 tensors, which is a third of the tensors of Qwen3-30B-A3B.
EXPERTS = PRESETS["tiny-moe"] | {
    "vocab_size": 49152,
    "hidden_size": 256,
    "num_hidden_layers": 8,
    "num_experts": 256,
    "moe_intermediate_size": 128,
}
MEGATRON = """torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 32 --hidden-size 4096 --ffn-hidden-size 11008 \\
  --num-attention-heads 32 --seq-length 4096 --max-position-embeddings 4096 --swiglu --normalization RMSNorm \\
  --position-embedding-type rope --disable-bias-linear --untie-embeddings-and-output-weights --attention-dropout 0 \\
  --hidden-dropout 0 --micro-batch-size 1 --global-batch-size 256 --train-iters 1000 --lr 3e-4 --bf16 \\
  --tokenizer-type HuggingFaceTokenizer --tokenizer-model {tokenizer} --data-path {data}
"""


def make_inputs(folder: Path) -> None:
    """Fill the folder with the inputs. The file `done` marks a folder that has them all."""
    _write_models(folder)
    _write_data(folder)
    for name, iterations in (("short", 100), ("long", 200_000)):
        _write_records(folder / f"{name}-run", iterations)
    for name, sources in (("one", 1), ("many", 2000)):
        blend = " ".join(f"1 {folder}/part-{number}" for number in range(sources))
        (folder / f"{name}.sh").write_text(MEGATRON.format(tokenizer=folder / "dense", data=blend))
    _train(folder, "dense-run", {"model.source": folder / "dense"})
    _train(folder, "experts-run", {"model.source": folder / "experts", "lora.rank": 8})
    packtrain.Run(folder / "experts-run").export(folder / "adapter", adapter=True)
    packtrain.Run(folder / "dense-run").export(folder / "dense-tuned", "bf16")
    packtrain.Run(folder / "experts-run").export(folder / "experts-tuned", "bf16")
    trained = AutoModelForCausalLM.from_pretrained(folder / "dense-tuned", dtype=torch.float32)
    torch.save(trained.state_dict(), folder / "dense-state.pt")
    (folder / "done").touch()


def _write_models(folder: Path) -> None:
    local_folder("model", DENSE, None, "files")
    (folder / "dense").symlink_to(local_folder("model", DENSE, None, "weights"))
    torch.manual_seed(0)
    config = AutoConfig.for_model(**EXPERTS)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "experts")
    AutoTokenizer.from_pretrained(folder / "dense").save_pretrained(folder / "experts")
    for preset in ("llama3-8b", "qwen3-30b-a3b"):
        AutoConfig.for_model(**PRESETS[preset]).save_pretrained(folder / preset)
    AutoConfig.for_model("deepseek_v3").save_pretrained(folder / "deepseek-v3")


def _write_data(folder: Path) -> None:
    """Write texts of Python source, and conversations whose turns are cut from those."""
    write_corpus(folder / "held-out.jsonl", 0.02)
    texts = [json.loads(line)["text"] for line in write_corpus(folder / "texts.jsonl", 1).read_text().splitlines()]
    draw = random.Random(0)
    with open(folder / "chats.jsonl", "w") as file:
        for _ in range(20_000):
            roles = ("user", "assistant") * draw.randint(1, 4)
            messages = [{"role": role, "content": draw.choice(texts)[: draw.randint(20, 400)]} for role in roles]
            file.write(json.dumps({"messages": messages}) + "\n")


def _write_records(folder: Path, iterations: int) -> None:
    template = record(1)
    run_folder(folder, [template | {"iteration": n, "loss": 2 + 9 / n**0.3} for n in range(1, iterations + 1)])


def _train(folder: Path, name: str, overrides: dict) -> None:
    recipe = packtrain.Recipe.load(
        "smollm2-chat",
        {"data.sources": [folder / "held-out.jsonl"], "batch.global_size": 1, "train.iterations": 1, "optim.warmup": 0},
    )
    packtrain.train(recipe.override(overrides | {"run.dir": folder / name}))
