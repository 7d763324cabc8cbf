"""The baselines of `benchmarks.post_training` and of `make gpu-check`. Run as a module, it prints a record a step."""

import json
import os
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from packtrain import Recipe
from packtrain.data.prepare import prepare_data
from packtrain.data.samples import Samples
from packtrain.data.tokenizer import load_codec, tokenizer_files
from packtrain.model_files import model_config
from packtrain.node.host import peak_resident_memory
from packtrain_models.adapters import PROJECTIONS
from tests.support.reference import documents


def _model(recipe, device, dtype):
    if recipe.model.source:
        return AutoModelForCausalLM.from_pretrained(recipe.model.source, dtype=dtype).to(device)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**model_config(recipe.model).to_hf()), dtype=dtype)


def _record(started, device, **fields):
    torch.get_device_module(device).synchronize()
    memory = torch.cuda.max_memory_allocated() if device == "cuda" else peak_resident_memory()
    return {"time": time.time(), "iteration_ms": 1000 * (time.time() - started), "peak_memory_bytes": memory, **fields}


def _micro_batches(rows, setting):
    form, size = setting.split(",")
    arrays = [torch.from_numpy(each) for each in (rows.input_ids, rows.labels, rows.position_ids)]
    if form == "packed":  # with position ids and no mask or cache, Transformers keeps packed documents apart
        for ids, labels, positions in zip(*(each.split(int(size)) for each in arrays), strict=True):
            yield {"input_ids": ids, "labels": labels, "position_ids": positions}
        return
    ordered = sorted(documents(*arrays), key=lambda each: len(each[0]))
    for start in range(0, len(ordered), int(size)):  # padding at the end is never attended to, so it needs no mask
        ids, labels = zip(*ordered[start : start + int(size)], strict=True)
        yield {"input_ids": pad_sequence(ids, True), "labels": pad_sequence(labels, True, -100)}


def peft_iterations(recipe, setting, device):
    from peft import LoraConfig, get_peft_model

    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    config = LoraConfig(r=recipe.lora.rank, lora_alpha=2 * recipe.lora.rank, target_modules=list(PROJECTIONS))
    model = get_peft_model(_model(recipe, device, dtype), config, autocast_adapter_dtype=False).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    adam, data = torch.optim.AdamW(trained, recipe.optim.lr, fused=True), prepare_data(recipe, 257)
    for iteration in range(1, data.iterations + 1):
        rows = Samples(data.plan, data.root).train(data.plan.phase(iteration).samples(iteration))
        started, total, count = time.time(), 0, int((rows.labels != -100).sum())
        for inputs in _micro_batches(rows, setting):
            inputs = {key: value.to(device) for key, value in inputs.items()}
            loss = model(**inputs, shift_labels=inputs["labels"], num_items_in_batch=count, use_cache=False).loss
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(trained, recipe.optim.clip)
        adam.step()
        adam.zero_grad()
        yield _record(started, device, loss=float(total), tokens=rows.tokens)


def trl_iterations(recipe, setting, device, each=lambda record: None):
    """One epoch, with as many pairs a step as Packtrain has on average, and without its default recomputation."""
    import datasets
    from trl import DPOConfig, DPOTrainer

    pairs = [json.loads(line) for line in Path(recipe.data.sources[0].path).read_text().splitlines()]
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    turns = [{key: [{"role": roles[key], "content": text}] for key, text in pair.items()} for pair in pairs]
    step, records = 2 * recipe.batch.global_size, []

    class Timer(TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.started = time.time()
            each(_record(self.started, device, pairs=0))

        def on_step_end(self, *_, **__):
            records.append(_record(self.started, device, pairs=step))
            each(records[-1])
            self.started = time.time()

    with tempfile.TemporaryDirectory() as scratch:
        for name, content in tokenizer_files(load_codec(None, None, Path(scratch)), None).items():
            Path(scratch, name).write_bytes(content)
        settings = DPOConfig(
            scratch,
            per_device_train_batch_size=int(setting),
            gradient_accumulation_steps=step // int(setting),
            num_train_epochs=1,
            max_length=recipe.data.seq_len,
            gradient_checkpointing=False,
            bf16=device == "cuda",
            use_cpu=device == "cpu",
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
        )
        DPOTrainer(
            _model(recipe, device, torch.float32),
            _model(recipe, device, torch.bfloat16 if device == "cuda" else torch.float32),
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
