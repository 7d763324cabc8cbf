"""The model alone on one device, beside Transformers. Needs only torch and Transformers.

    PYTHONPATH=models python benchmarks/single_gpu.py
    PYTHONPATH=models python benchmarks/single_gpu.py --device cpu --preset tiny --seq-len 128 --eager   # a dry run

The targets on an H100 are 1.3x Transformers and 50% MFU. Both train bf16 weights with fused AdamW.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from packtrain_models.batch import TokenBatch
from packtrain_models.config import ModelConfig
from packtrain_models.kernels import Kernels
from packtrain_models.layers import Execution
from packtrain_models.llama import Llama
from packtrain_models.presets import PRESETS
from packtrain_models.weights import FolderWeights, load_weights


def stepper(model, loss_of, device):
    adam = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step():
        torch.get_device_module(device).synchronize()
        started = time.perf_counter()
        (loss := loss_of()).backward()
        adam.step()
        adam.zero_grad()
        torch.get_device_module(device).synchronize()
        return time.perf_counter() - started, loss.item()

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--preset", default="llama3.2-1b")
    parser.add_argument("--seq-len", type=int, default=4096)
    parser.add_argument("--micro-size", type=int, default=2)
    parser.add_argument("--peak-tflops", type=float, default=989)
    parser.add_argument("--eager", action="store_true", help="compile nothing")
    options = parser.parse_args()
    device, config = torch.device(options.device), ModelConfig.from_hf(PRESETS[options.preset])
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    with device, tempfile.TemporaryDirectory() as folder:
        theirs = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config.to_hf()), dtype=dtype)
        theirs.save_pretrained(folder)
        ours = Llama(config, Execution(kernels=Kernels() if options.eager else Kernels.compiled(), dtype=dtype))
        load_weights(ours, FolderWeights(config, Path(folder)))
    ids = torch.randint(config.vocab_size, (options.micro_size, options.seq_len))
    labels = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
    batch = TokenBatch.from_rows(ids, labels, torch.arange(options.seq_len).expand_as(ids)).to(device)
    inputs = {"input_ids": ids.to(device), "labels": ids.to(device), "use_cache": False}
    steps = {
        "packtrain": stepper(ours, lambda: ours(batch) / len(batch.trained), device),
        "transformers": stepper(theirs, lambda: theirs(**inputs).loss, device),
    }
    if not options.eager:
        compiled = torch.compile(theirs)
        steps["transformers, compiled"] = stepper(theirs, lambda: compiled(**inputs).loss, device)
    runs = [{name: step() for name, step in steps.items()} for _ in range(13)]
    torch.testing.assert_close(runs[0]["packtrain"][1], runs[0]["transformers"][1], rtol=5e-3, atol=0)
    seconds = {name: statistics.median(run[name][0] for run in runs[3:]) for name in steps}
    flops = config.flops(list(batch.lengths), len(batch.trained))
    for name, spent in seconds.items():
        print(f"{name}: {ids.numel() / spent:,.0f} tokens/s, MFU {flops / spent / options.peak_tflops / 1e12:.1%}")
    our_seconds = seconds.pop("packtrain")
    print(f"{min(seconds.values()) / our_seconds:.2f}x the best peer")


if __name__ == "__main__":
    main()
