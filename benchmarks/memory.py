"""Each rank's peak memory on a model of 438M parameters, beside the estimate, through import, save and export.

    python -m benchmarks.memory

It needs about 20 GB of memory and 8 GB of disk. Figures are resident memory above that of an idle rank.
"""

import ctypes
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch

from packtrain import Recipe
from packtrain.checkpoint.model_folder import ModelFolderContents, write_model
from packtrain.layout.memory import rank_memory
from packtrain.layout.ranks import Layout
from packtrain.node.host import peak_resident_memory
from packtrain.node.messages import Done
from packtrain.storage.location import Location
from packtrain_models.families.presets import PRESETS

SHAPE = PRESETS["benchmark"] | {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 12}
# Tensor, pipeline, data, ZeRO stage.
LAYOUTS = [(1, 1, 1, 1), (2, 1, 1, 1), (4, 1, 1, 1), (1, 2, 1, 1), (2, 2, 1, 1)]
LAYOUTS += [(1, 1, 2, zero) for zero in range(4)] + [(1, 1, 4, zero) for zero in (2, 3)]
ACTIVATIONS = [(False, "none"), (True, "none"), (False, "selective"), (False, "full"), (True, "full")]
GIB = 2**30


def resident():
    return psutil.Process().memory_info().rss


def whole_life(link, launch, spec):
    from packtrain.trainer.main import train

    idle = resident()
    send = link.send
    link.send = lambda message: None if isinstance(message, Done) else send(message)
    train(link, launch, spec)
    send({"bytes": peak_resident_memory() - idle})
    send(Done(1))


def one_forward(link, launch, spec):
    """What the layers keep for the backward pass."""
    from packtrain.trainer.communication.mesh import join
    from packtrain.trainer.engine.shard_model import model_builder
    from packtrain.trainer.step.feed import Feed

    torch.set_num_threads(spec.threads)
    model = model_builder(launch.plan, mesh := join(launch.plan, spec, link), link)()
    for parameter in model.parameters():
        parameter.data.fill_(0.001)
    model.output, (batch,) = None, next(Feed(launch.plan, spec, mesh).training(0)).batches
    ctypes.CDLL(None).malloc_trim(0)
    before, out = resident(), model(batch)
    ctypes.CDLL(None).malloc_trim(0)
    link.send({"bytes": resident() - before, "alive": out.requires_grad})
    link.send(Done(0))


def export(checkpoint, folder):
    idle = resident()
    write_model(ModelFolderContents.of(checkpoint), Path(folder), "bf16")
    return peak_resident_memory() - idle


def make_weights(folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPE), dtype=torch.bfloat16).save_pretrained(folder)


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main():
    from tests.support.bare import Bare

    def largest(recipe, entry):
        result = bare.train(recipe, entry=f"benchmarks.memory:{entry}")
        return result, max(each["bytes"] for each in result.others if isinstance(each, dict))

    with tempfile.TemporaryDirectory() as scratch:
        apart(make_weights, f"{scratch}/model")
        bare = Bare()
        base = Recipe(
            model={"source": f"{scratch}/model", "tokenizer": "bytes"},
            data={"sources": ["builtin:python-docs"], "seq_len": 16},
            batch={"global_size": 2, "micro_size": 1},
            train={"iterations": 1, "precision": "bf16"},
            run={"dir": f"{scratch}/run"},
        )
        print("| layout, bf16 | measured, GiB | estimate, GiB | ratio |\n|---|---|---|---|")
        for tp, pp, dp, zero in LAYOUTS:
            Location.of(base.run.dir).remove()
            parallel = {"tensor": tp, "pipeline": pp, "data": dp, "zero": zero}
            recipe = base.override({"parallel": parallel, "batch.global_size": max(dp, 2)})
            result, measured = largest(recipe, "whole_life")
            estimate = rank_memory(
                recipe, result.prepared.config, layout := Layout(tp, pp, dp), 1, "cpu", 2, capability=None
            ).total
            print(
                f"| {layout}, ZeRO-{zero} | {measured / GIB:.2f} | {estimate / GIB:.2f} | {measured / estimate:.2f} |",
                flush=True,
            )
        exported = apart(export, result.checkpoints[1], scratch)
        print(f"\nExporting {result.prepared.config.parameter_count:,} parameters took {exported / GIB:.2f} GiB.\n")
        print("| TP2, fp32, 1,024 tokens | activations |\n|---|---|")
        for sequence, recompute in ACTIVATIONS:
            settings = {"parallel": {"tensor": 2, "sequence": sequence}, "memory.recompute": recompute}
            settings |= {"data.seq_len": 1024, "batch.global_size": 1, "train.precision": "fp32"}
            kept = largest(base.override(settings), "one_forward")[1]
            print(f"| sequence: {str(sequence).lower()}, recompute: {recompute} | {kept >> 20} MiB |", flush=True)


if __name__ == "__main__":
    main()
