"""One rank of a baseline in `benchmarks.throughput`: Transformers' model under DeepSpeed, FSDP2 or torch's own TP.

Rank 0 prints a line of JSON an iteration.
"""

import contextlib
import importlib
import json
import os
import sys
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForCausalLM

from packtrain.node.host import peak_resident_memory


def adamw(model, optim):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": optim["weight_decay"]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr=optim["lr"], betas=optim["betas"], eps=optim["eps"], fused=True)


class DeepSpeedBaseline:
    def __init__(self, model, optim, stage):
        import deepspeed

        self.replicas = dist.get_world_size()
        vars(importlib.import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None  # for inference only
        hidden = model.config.hidden_size
        zero = {"stage": stage, "reduce_bucket_size": 1 << 22}  # the default would add 2 GB to its memory
        if stage == 3:  # what Transformers' "auto" values give
            zero |= {
                "stage3_prefetch_bucket_size": int(0.9 * hidden**2),
                "stage3_param_persistence_threshold": 10 * hidden,
            }
        config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": optim["clip"], "zero_optimization": zero}
        self.model = deepspeed.initialize(model=model, optimizer=adamw(model, optim), config=config)[0]

    def backward(self, inputs, last):
        self.model.set_gradient_accumulation_boundary(last)
        loss = self.model(**inputs).loss
        self.model.backward(loss * self.replicas, scale_wrt_gas=False)
        return loss

    def step(self):
        self.model.step()


class TorchBaseline:
    def __init__(self, model, optim, kind):
        mesh = init_device_mesh("cpu", (2,))
        self.model, self.clip, self.replicas = model, optim["clip"], 2 if kind == "fsdp2" else 1
        if kind == "fsdp2":
            from torch.distributed.fsdp import fully_shard

            for module in (*model.model.layers, model):
                fully_shard(module, mesh=mesh)
        else:
            from torch.distributed.tensor import Replicate, Shard
            from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

            plan = {
                f"model.layers.*.{name}_proj": ColwiseParallel() for name in ("self_attn.[qkv]", "mlp.gate", "mlp.up")
            }
            plan |= {f"model.layers.*.{name}_proj": RowwiseParallel() for name in ("self_attn.o", "mlp.down")}
            plan["model.embed_tokens"] = RowwiseParallel(input_layouts=Replicate())
            plan["lm_head"] = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
            parallelize_module(model, mesh, plan)
        self.adam = adamw(model, optim)

    def backward(self, inputs, last):
        from torch.distributed.tensor.parallel import loss_parallel

        with loss_parallel() if self.replicas == 1 else contextlib.nullcontext():
            loss = self.model(**inputs).loss
            (loss * self.replicas).backward()
        return loss.full_tensor() if hasattr(loss, "full_tensor") else loss

    def step(self):
        norms = [torch.linalg.vector_norm(p.grad.double()) for p in self.model.parameters()]
        total = torch.stack([n.full_tensor() if hasattr(n, "full_tensor") else n for n in norms]).norm().item()
        for parameter in self.model.parameters():
            parameter.grad.mul_(min(1.0, self.clip / (total + 1e-6)))
        self.adam.step()
        self.adam.zero_grad()


def main(kind, folder, batches, optim, micro, mode):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    dist.init_process_group("gloo")
    torch.set_num_threads(2 // dist.get_world_size())
    model, optim = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train(), json.loads(optim)
    baseline = (
        DeepSpeedBaseline(model, optim, int(kind[-1])) if kind.startswith("zero") else TorchBaseline(model, optim, kind)
    )
    if hasattr(model.config, "num_local_experts"):
        model.set_experts_implementation(mode)
    for layer in model.model.layers if mode == "compiled" else ():
        layer.forward = torch.compile(layer.forward)
    data = {name: torch.from_numpy(array) for name, array in np.load(batches).items()}
    for ids, labels, positions in zip(data["input_ids"], data["labels"], data["position_ids"], strict=True):
        started, total = time.time(), torch.zeros(())
        shares = torch.arange(len(ids)).chunk(baseline.replicas)[dist.get_rank() % baseline.replicas].split(int(micro))
        for number, rows in enumerate(shares, 1):
            # With position ids and no mask or cache, Transformers keeps packed documents apart.
            inputs = {
                "input_ids": ids[rows],
                "position_ids": positions[rows],
                "use_cache": False,
                "labels": labels[rows],
            }
            inputs |= {"shift_labels": labels[rows], "num_items_in_batch": int((labels != -100).sum())}
            total += baseline.backward(inputs, number == len(shares)).detach()
        baseline.step()
        dist.all_reduce(total)
        record = {"time": time.time(), "iteration_ms": 1000 * (time.time() - started), "tokens": ids.numel()}
        record |= {
            "loss": total.item() * baseline.replicas / dist.get_world_size(),
            "peak_memory_bytes": peak_resident_memory(),
        }
        if dist.get_rank() == 0:
            print(json.dumps(record), file=answers)


if __name__ == "__main__":
    main(*sys.argv[1:])
