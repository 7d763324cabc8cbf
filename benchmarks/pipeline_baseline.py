"""One rank of Transformers' Llama under `torch.distributed.pipelining`, for `benchmarks.throughput`.

Its mode is a schedule's name and each stage's number of layers, such as `1F1B:5-1`. Rank 0 prints the records.
"""

import itertools
import json
import os
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import get_schedule_class
from transformers import AutoModelForCausalLM

from benchmarks.baseline import adamw
from packtrain.node.host import peak_resident_memory


class Stage(torch.nn.Module):
    """For samples of one document, which need no mask."""

    def __init__(self, model, layers, first, last):
        super().__init__()
        self.embedding = model.model.embed_tokens if first else torch.nn.Identity()
        self.layers, self.rotary = model.model.layers[layers], model.model.rotary_emb
        self.output = torch.nn.Sequential(model.model.norm, model.lm_head) if last else torch.nn.Identity()

    def forward(self, x):
        x = self.embedding(x)
        angles = self.rotary(x, torch.arange(x.shape[1])[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=angles)
        return self.output(x)


def own_stages(folder, name, counts):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    owners = (0, 1, 1, 0) if name == "ZBVZeroBubble" else (0, 1, 0, 1)
    bounds, stages = [0, *itertools.accumulate(counts)], []
    for index in range(len(counts)):
        if owners[index] == dist.get_rank():
            module = Stage(model, slice(*bounds[index : index + 2]), index == 0, index == len(counts) - 1)
            stages.append(PipelineStage(module, index, len(counts), torch.device("cpu")))
    return stages


def main(_, folder, batches, optim, micro, mode):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    name, counts = mode.split(":")
    stages, optim = own_stages(folder, name, [int(count) for count in counts.split("-")]), json.loads(optim)
    data = {key: torch.from_numpy(array) for key, array in np.load(batches).items()}
    trained = int((data["labels"][0] != -100).sum())
    schedule = get_schedule_class(name)(
        stages if len(stages) > 1 else stages[0],
        data["labels"].shape[1] // int(micro),
        loss_fn=lambda logits, labels: (
            F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / trained
        ),
        scale_grads=False,
    )
    model = torch.nn.ModuleList(stage.submod for stage in stages)
    adam = adamw(model, optim)
    for ids, labels in zip(data["input_ids"], data["labels"], strict=True):
        started, losses = time.time(), []
        inputs = [ids] if any(stage.is_first for stage in stages) else []
        targets = {"target": labels, "losses": losses} if any(stage.is_last for stage in stages) else {}
        schedule.step(*inputs, **targets, return_outputs=False)
        norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()])
        dist.all_reduce(sums := torch.tensor([norm**2, sum(loss.item() for loss in losses)]))
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), optim["clip"], sums[0].sqrt())
        adam.step()
        adam.zero_grad()
        dist.all_reduce(memory := torch.tensor(peak_resident_memory()), dist.ReduceOp.MAX)
        record = {"time": time.time(), "iteration_ms": 1000 * (time.time() - started), "tokens": ids.numel()}
        if dist.get_rank() == 0:
            print(json.dumps(record | {"loss": sums[1].item(), "peak_memory_bytes": memory.item()}), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
