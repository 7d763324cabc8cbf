"""The baselines of `benchmarks.post_training` and of `make gpu-check`. Run as a module, it prints a record a step."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoTokenizer, TrainerCallback

from benchmarks.hf_models import load_model, micro_batches
from packtrain import Recipe
from packtrain.data.documents.tokenizer_files import tokenizer_files
from packtrain.data.order.samples import Samples
from packtrain.data.prepare import prepare_data
from packtrain.node.host import peak_resident_memory
from packtrain_models.adapters import PROJECTIONS


def _record(started, device, **fields):
    torch.get_device_module(device).synchronize()
    memory = torch.cuda.max_memory_allocated() if device == "cuda" else peak_resident_memory()
    return {"time": time.time(), "iteration_ms": 1000 * (time.time() - started), "peak_memory_bytes": memory, **fields}


def peft_iterations(recipe, setting, device):
    from peft import LoraConfig, get_peft_model

    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    config = LoraConfig(r=recipe.lora.rank, lora_alpha=2 * recipe.lora.rank, target_modules=list(PROJECTIONS))
    model = get_peft_model(load_model(recipe, device, dtype), config, autocast_adapter_dtype=False).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    adam, data = torch.optim.AdamW(trained, recipe.optim.lr, fused=True), prepare_data(recipe, 257)
    for iteration in range(1, data.iterations + 1):
        rows = Samples(data.plan, data.root).train(data.plan.phase(iteration).samples(iteration))
        batches = list(micro_batches(rows, setting, device))
        started, total = time.time(), 0
        for inputs in batches:
            loss = model(**inputs).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, recipe.optim.clip)
        adam.step()
        adam.zero_grad()
        yield _record(started, device, loss=float(total), tokens=rows.tokens)


def trl_iterations(recipe, setting, device, each=lambda record: None):
    """On Packtrain's pairs in Packtrain's steps. The first record marks the start of the reference's work."""
    import datasets
    from trl import DPOConfig, DPOTrainer

    size, reference, *checkpointing = setting.split(",")
    lines, data = Path(recipe.data.sources[0].path).read_text().splitlines(), prepare_data(recipe, 1024, pairs=True)
    rows = Samples(data.plan, data.root).train(range(data.iterations * recipe.batch.global_size))
    pairs = [json.loads(lines[side.row - 1]) for row in rows.documents for side in row[::2]]
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    turns = [{key: [{"role": roles[key], "content": text}] for key, text in pair.items()} for pair in pairs]
    step, records = 2 * recipe.batch.global_size, []

    def add_record(**fields):
        records.append(_record(records[-1]["time"] if records else time.time(), device, **fields))
        each(records[-1])

    class Trainer(DPOTrainer):
        def _precompute_ref_logps(self, *arguments):
            add_record(pairs=0)
            return super()._precompute_ref_logps(*arguments)

    class Timer(TrainerCallback):
        def on_train_begin(self, *_, **__):
            if not records:
                add_record(pairs=0)

        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                add_record(pairs=step, loss=logs["loss"])

    with tempfile.TemporaryDirectory() as scratch:
        for name, content in tokenizer_files(data.codec, None).items():
            Path(scratch, name).write_bytes(content)
        settings = DPOConfig(
            scratch,
            per_device_train_batch_size=int(size),
            gradient_accumulation_steps=step // int(size),
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            learning_rate=recipe.optim.lr,
            lr_scheduler_type="constant",
            adam_beta2=recipe.optim.betas[1],
            max_length=recipe.data.seq_len,
            gradient_checkpointing=bool(checkpointing),
            precompute_ref_log_probs=reference == "precomputed",
            bf16=device == "cuda",
            use_cpu=device == "cpu",
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        half = torch.bfloat16 if device == "cuda" else torch.float32
        Trainer(
            load_model(recipe, device, torch.float32),
            load_model(recipe, device, half) if reference == "resident" else None,
            settings,
            train_dataset=datasets.Dataset.from_list(turns),
            processing_class=AutoTokenizer.from_pretrained(scratch, pad_token="<|endoftext|>"),
            callbacks=[Timer()],
        ).train()
    return records


def main(kind, setting, path):
    answers, recipe = os.fdopen(os.dup(1), "w", buffering=1), Recipe.load(path)
    os.dup2(2, 1)

    def show(record):
        print(json.dumps(record), file=answers)

    if kind == "peft":
        for record in peft_iterations(recipe, setting, "cpu"):
            show(record)
    else:
        trl_iterations(recipe, setting, "cpu", show)
    time.sleep(3600)  # until the benchmark ends it


if __name__ == "__main__":
    main(*sys.argv[1:])
