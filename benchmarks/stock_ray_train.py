"""The baseline in `faults` and `spot_replay`: Ray Train's elastic trainer, Transformers' Llama and DDP.

It takes a recipe for the model's shape and the batch, and appends to metrics.jsonl and events.jsonl.
"""

import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import ray.train
import ray.train.torch
import torch

from packtrain import Recipe
from packtrain.model.files import model_config


def append(path, **entry):
    with open(path, "a") as file:
        file.write(json.dumps({"time": time.time(), **entry}) + "\n")


def loop(settings):
    from transformers import LlamaConfig, LlamaForCausalLM

    context, folder = ray.train.get_context(), Path(settings["dir"])
    rank, size = context.get_world_rank(), context.get_world_size()
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**settings["model"]))
    adam, iteration = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True), 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as path:
            saved = torch.load(Path(path) / "state.pt", weights_only=True)
        model.load_state_dict(saved["model"])
        adam.load_state_dict(saved["adam"])
        iteration = saved["iteration"]
    wrapped = ray.train.torch.prepare_model(model)
    ranks = [None] * size
    me = {"rank": rank, "pid": os.getpid(), "node": ray.get_runtime_context().get_node_id()}
    torch.distributed.all_gather_object(ranks, me)
    if rank == 0:
        append(folder / "events.jsonl", event="layout", iteration=iteration + 1, ranks=ranks)
    while True:
        iteration, started = iteration + 1, time.time()
        rows = torch.randint(256, settings["batch"], generator=torch.Generator().manual_seed(iteration))
        micro_batches = rows[rank::size].split(8)
        for number, ids in enumerate(micro_batches, 1):
            with wrapped.no_sync() if size > 1 and number < len(micro_batches) else contextlib.nullcontext():
                (wrapped(input_ids=ids, labels=ids, use_cache=False).loss / len(micro_batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()
        if rank == 0:
            append(folder / "metrics.jsonl", iteration=iteration, dp=size, iteration_ms=1000 * (time.time() - started))
        if iteration % settings["checkpoint_every"] == 0:
            with tempfile.TemporaryDirectory() as path:
                state = {"model": model.state_dict(), "adam": adam.state_dict(), "iteration": iteration}
                torch.save(state, Path(path) / "state.pt")
                ray.train.report({}, checkpoint=ray.train.Checkpoint.from_directory(path) if rank == 0 else None)


if __name__ == "__main__":
    recipe = Recipe.load(sys.argv[1])
    os.makedirs(recipe.run.dir, exist_ok=True)
    shape = model_config(recipe.model).to_hf()
    ray.train.torch.TorchTrainer(
        loop,
        train_loop_config={
            "dir": recipe.run.dir,
            "model": shape,
            "checkpoint_every": recipe.checkpoint.every,
            "batch": (recipe.batch.global_size, recipe.data.seq_len),
        },
        scaling_config=ray.train.ScalingConfig(
            num_workers=recipe.parallel.replicas, elastic_resize_monitor_interval_s=2
        ),
        run_config=ray.train.RunConfig(
            "stock",
            recipe.run.dir,
            failure_config=ray.train.FailureConfig(max_failures=-1),
            checkpoint_config=ray.train.CheckpointConfig(num_to_keep=3),
        ),
    ).fit()
