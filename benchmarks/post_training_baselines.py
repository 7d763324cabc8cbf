"""The baselines of `benchmarks.post_training` and of `make gpu-check`. Run as a module, it prints a record a step."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

from benchmarks.hf_models import load_model, micro_batches
from packtrain import Recipe
from packtrain.data.documents.tokenizer_files import tokenizer_files
from packtrain.data.order.samples import Samples
from packtrain.data.prepare import prepare_data
from packtrain.metrics.log import Log
from packtrain.node.host import peak_resident_memory
from packtrain.preparation.prepared_run import PreparedRun
from packtrain_models.adapters import PROJECTIONS


def _record(started, device, **fields):
    torch.get_device_module(device).synchronize()
    memory = torch.cuda.max_memory_allocated() if device == "cuda" else peak_resident_memory()
    return {"time": time.time(), "iteration_ms": 1000 * (time.time() - started), "peak_memory_bytes": memory, **fields}


def peft_iterations(recipe, setting, device):
    from peft import LoraConfig, get_peft_model

    # cuDNN's attention plans anew for each length, at about a second each, so only samples of one length may use it.
    torch.backends.cuda.enable_cudnn_sdp(setting.startswith("packed"))
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    rank, dropout = recipe.lora.rank, recipe.lora.dropout or 0.0
    config = LoraConfig(r=rank, lora_alpha=2 * rank, lora_dropout=dropout, target_modules=list(PROJECTIONS))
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
    """DPO, KTO or a reward model on Packtrain's records in Packtrain's steps. The first record marks the start."""
    import datasets
    import trl

    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for each batch's length
    size, reference, *checkpointing = setting.split(",")
    kind = recipe.objective.kind
    method, sides = {"dpo": ("DPO", 2), "kto": ("KTO", 1), "reward": ("Reward", 2)}[kind]
    lines, data = (
        Path(recipe.data.sources[0].path).read_text().splitlines(),
        PreparedRun.prepare(recipe, Log(quiet=True)).data,
    )
    rows = Samples(data.plan, data.root).train(range(data.iterations * recipe.batch.global_size))
    pairs = [json.loads(lines[side.row - 1]) for row in rows.documents for side in row[::sides]]
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant", "completion": "assistant"}
    turns = [
        {key: [{"role": roles[key], "content": value}] if key in roles else value for key, value in pair.items()}
        for pair in pairs
    ]
    step, records = len(pairs) // data.iterations, []

    def add_record(**fields):
        records.append(_record(records[-1]["time"] if records else time.time(), device, **fields))
        each(records[-1])

    class Trainer(getattr(trl, f"{method}Trainer")):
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
        settings = getattr(trl, f"{method}Config")(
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
            **({"precompute_ref_log_probs": True} if reference == "precomputed" else {}),
            bf16=device == "cuda",
            use_cpu=device == "cpu",
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        half = torch.bfloat16 if device == "cuda" else torch.float32
        if kind == "reward":
            model = AutoModelForSequenceClassification.from_pretrained(recipe.model.source, num_labels=1)
        else:
            model = load_model(recipe, device, torch.float32)
        Trainer(
            model,
            *([load_model(recipe, device, half)] if reference == "resident" else []),
            args=settings,
            train_dataset=datasets.Dataset.from_list(turns),
            processing_class=AutoTokenizer.from_pretrained(scratch, pad_token="<|endoftext|>"),
            callbacks=[Timer()],
        ).train()
    return records


def gkd_iterations(recipe, setting, each):
    """Forward KL on Packtrain's conversations in Packtrain's steps. The first record marks the start."""
    import datasets
    from transformers import AutoModelForCausalLM
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    size, *checkpointing = setting.split(",")
    data, started = prepare_data(recipe, 257), [time.time()]
    reader = Samples(data.plan, data.root)
    steps = [reader.train(data.plan.phase(n).samples(n)) for n in range(1, data.iterations + 1)]

    def as_trl_takes_it(inputs):
        ids = inputs["input_ids"]
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": inputs["labels"].roll(1, 1)}

    class Trainer(GKDTrainer):
        def get_batch_samples(self, *_):
            """A step has as many micro-batches as Packtrain's samples hold conversations."""
            batches = list(micro_batches(steps[self.state.global_step], f"documents,{size}", "cpu"))
            return [{"batches": batches}], batches[0]["num_items_in_batch"]

        def training_step(self, model, inputs, count):
            step = super().training_step
            return sum(step(model, as_trl_takes_it(each), count) for each in inputs["batches"])

    class Timer(TrainerCallback):
        def on_train_begin(self, *_, **__):
            each(_record(started[-1], "cpu", tokens=0))

        def on_step_end(self, _, state, *__, **___):
            each(_record(started[-1], "cpu", tokens=steps[state.global_step - 1].tokens))

    with tempfile.TemporaryDirectory() as scratch:
        for name, content in tokenizer_files(data.codec, None).items():
            Path(scratch, name).write_bytes(content)
        settings = GKDConfig(
            scratch,
            lmbda=0.0,
            beta=0.0,
            max_steps=len(steps),
            per_device_train_batch_size=1,
            learning_rate=recipe.optim.lr,
            gradient_checkpointing=bool(checkpointing),
            bf16=False,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        Trainer(
            load_model(recipe, "cpu", torch.float32),
            AutoModelForCausalLM.from_pretrained(recipe.objective.teacher, dtype=torch.float32),
            settings,
            train_dataset=datasets.Dataset.from_list([{"input_ids": [0, 0]}] * len(steps)),
            processing_class=AutoTokenizer.from_pretrained(scratch, pad_token="<|endoftext|>"),
            callbacks=[Timer()],
        ).train()


def main(kind, setting, path):
    answers, recipe = os.fdopen(os.dup(1), "w", buffering=1), Recipe.load(path)
    os.dup2(2, 1)

    def show(record):
        print(json.dumps(record), file=answers)

    if kind == "peft":
        for record in peft_iterations(recipe, setting, "cpu"):
            show(record)
    elif kind == "gkd":
        gkd_iterations(recipe, setting, show)
    else:
        trl_iterations(recipe, setting, "cpu", show)
    time.sleep(3600)  # until the benchmark ends it


if __name__ == "__main__":
    main(*sys.argv[1:])
