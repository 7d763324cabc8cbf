"""The checks. Each puts its figures in `found` as it gets them, and then asserts what must hold of them."""

import contextlib
import functools
import importlib.util
import json
import statistics
import sys
import time
import traceback
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from benchmarks import post_training
from benchmarks import post_training_baselines as baselines
from packtrain import Recipe
from packtrain.data.samples import Samples
from packtrain.layout.gpus import find_gpu, named_gpu
from packtrain.layout.ranks import Layout
from packtrain.model_files import model_config
from packtrain.node.messages import Notice, Scored
from packtrain.tools.plan.trace.tracing import trace
from packtrain_models import attention
from packtrain_models.batch import TokenBatch
from packtrain_models.matmul import add_product_
from tests.support.bare import Bare

# Heads of 64, so that flash attention takes them; grouped queries; and a vocabulary and an MLP that are prime.
SMALL = {
    "model_type": "llama",
    "vocab_size": 1009,
    "hidden_size": 256,
    "intermediate_size": 509,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
H100_TARGETS = {"against_transformers": 1.3, "mfu": 0.5}
NEMO_TOKENS_PER_S = 12_473  # what NeMo Automodel reports for Llama 3 8B with LoRA on one H100
_WARM_UP, _TIMED = 2, 4


class _Enough(Exception):
    """Ends a run before its last checkpoint, which at full size would be 15 GB."""


def relative(values, references):
    return max(abs(value / reference - 1) for value, reference in zip(values, references, strict=True))


def distance(values, reference):
    return ((values.float() - reference).norm() / reference.norm()).item()


class Checks:
    def __init__(self, device, shrunk, scratch):
        self.device, self.shrunk, self.scratch, self.found = device, shrunk, Path(scratch), {}

    @functools.cached_property
    def ranks(self):
        return Bare(self.device)

    def recipe(self, model, lengths, seq_len, batch):
        draw, data = np.random.default_rng(0), self.scratch / f"ids-{seq_len}-{len(lengths)}.jsonl"
        rows = ({"input_ids": draw.integers(0, SMALL["vocab_size"], length).tolist()} for length in lengths)
        data.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return Recipe(
            model=model | {"tokenizer": "bytes"},
            data={"sources": [data], "seq_len": seq_len, "cache": self.scratch / "cache"},
            batch=batch,
            optim={"lr": 3e-4, "schedule": "constant", "warmup": 0, "eps": 1e-6},
            train={"iterations": 8, "precision": "bf16", "compile": not self.shrunk},
            run={"dir": self.scratch / f"run-{time.time_ns()}"},
        )

    def packed_recipe(self, model):
        lengths = np.random.default_rng(1).integers(2, 200, 200)
        return self.recipe(model, lengths, 64 if self.shrunk else 256, {"global_size": 5, "micro_size": 2})

    def large_recipe(self):
        """Llama 3.2 1B's shape, on one document a sample."""
        if self.shrunk:
            return self.recipe({"config": SMALL}, [128] * 16, 128, {"global_size": 4, "micro_size": 2})
        return self.recipe({"preset": "llama3.2-1b"}, [4096] * 64, 4096, {"global_size": 16, "micro_size": 4})

    def wait(self):
        torch.get_device_module(self.device).synchronize()
        return time.perf_counter()

    def environment(self):
        """It also brings the libraries into the disk's cache, for the checks that follow."""
        self.found |= {key: self.ranks.node[key] for key in ("python", "packages", "cuda", "gpus")}
        assert self.device == "cpu" or self.found["gpus"], "torch finds no GPU"

    def kernels(self):
        """Attention as each kind of batch takes it, and the product that adds into fp32, against plain fp32."""
        torch.manual_seed(0)
        long = 512 if self.shrunk else 2048
        batches = {"packed": ((5, 131, 1, 300), None), "window": ((5, 131, 300), 40), "whole": ((long, long), None)}
        errors = self.found["errors"] = {}
        for name, (lengths, window) in batches.items():
            positions = torch.cat([torch.arange(length) for length in lengths])[None]
            batch = TokenBatch.from_rows(positions, positions, positions).to(torch.device(self.device))
            *qkv, grad = (torch.randn(sum(lengths), heads, 64, device=self.device).bfloat16() for heads in (4, 2, 2, 4))
            index = torch.arange(sum(lengths), device=self.device)
            behind = index[:, None] - index
            seen = (behind >= 0) & (behind <= batch.positions[:, None]) & (behind < (window or 1 << 30))
            wide = [each.float().requires_grad_() for each in qkv]
            expected = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in wide), seen, enable_gqa=True)
            ours = attention.attend(*(each.requires_grad_() for each in qkv), batch, window)
            results = ours, *torch.autograd.grad(ours, qkv, grad)
            references = expected.transpose(0, 1), *torch.autograd.grad(expected, wide, grad.float().transpose(0, 1))
            errors[f"attention, {name}"] = max(map(distance, results, references))
            if self.device == "cuda":
                self.found[name] = attention.choose_kernel(torch.cuda.get_device_capability()[0], 64, lengths, window)
        a, b = (torch.randn(shape, device=self.device).bfloat16() for shape in ((509, 256), (256, 131)))
        total = torch.full((509, 131), torch.nan, device=self.device)
        for number in range(512):  # a sum in bf16 would stop growing halfway
            add_product_(total, a, b, 0.5, overwrite=number == 0)
        errors["product"] = distance(total, 256 * a.float() @ b.float())
        assert all(error < 1e-2 for error in errors.values()), f"a kernel is over 1e-2 from fp32: {errors}"

    def parity(self):
        """Eight iterations on packed documents, against Transformers in fp32 on the CPU."""
        from tests.support import reference

        folder = reference.make_model(self.scratch / "small", SMALL)
        recipe, expected = self.packed_recipe({"source": folder}), None
        for zero in (1, 3):
            result = self.ranks.train(recipe.override({"parallel.zero": zero, "run.dir": f"{recipe.run.dir}-{zero}"}))
            samples = Samples(result.prepared.data.plan, result.prepared.data.root)
            batches = [samples.train(range(5 * n, 5 * n + 5)) for n in range(8)]
            expected = expected or reference.train(folder, batches, recipe.optim, result["lr"])
            self.found[f"zero{zero}"] = {
                "loss": relative(result["loss"], expected[0]),
                "grad_norm": relative(result["grad_norm"], expected[1]),
                "warnings": [each.text for each in result.others if isinstance(each, Notice)],
            }
        for name, errors in self.found.items():
            assert errors["loss"] < 5e-3 and errors["grad_norm"] < 5e-2 and not errors["warnings"], f"{name}: {errors}"

    def resume(self):
        """A checkpoint is written from a snapshot, which is copied while the next iteration runs."""
        recipe = self.packed_recipe({"config": SMALL}).override({"checkpoint": {"every": 4, "snapshot_budget": 1}})
        whole = self.ranks.train(recipe, snapshots=True)
        again = recipe.override({"run.dir": f"{recipe.run.dir}-again"})
        continued = self.ranks.train(again, whole.checkpoints[4], snapshots=True)
        self.found |= {"losses": whole["loss"][4:], "continued": continued["loss"]}
        assert continued["loss"][0] == whole["loss"][4], "the restored weights give another loss"
        # On a GPU, attention's backward pass sums in no fixed order.
        assert relative(continued["loss"], whole["loss"][4:]) < 1e-3, "the continued run takes another path"

    def exact(self):
        """With `train.exact`, a run that is continued from a checkpoint has the bits of one that was not."""
        settings = {"checkpoint.every": 4, "train.exact": True, "train.digest_every": 1, "train.compile": "auto"}
        whole = self.ranks.train(recipe := self.packed_recipe({"config": SMALL}).override(settings))
        continued = self.ranks.train(recipe.override({"run.dir": f"{recipe.run.dir}-again"}), whole.checkpoints[4])
        self.found |= {"digests": whole["digest"][4:], "continued": continued["digest"]}
        assert whole.checkpoints[4].state_digest == whole["digest"][3], "the device and the host have two digests"
        for key in ("loss", "grad_norm", "digest"):
            assert continued[key] == whole[key][4:], f"the continued run has another {key}"

    def memory(self):
        """The trace's peak against the allocator's, and the host's real waits for the device."""
        recipe = self.large_recipe()
        result = self.ranks.train(recipe, entry="tests.support.measuring:two_iterations")
        (measured,) = (each for each in result.others if isinstance(each, dict))
        gpu = None if self.device == "cpu" else find_gpu(self.ranks.node["gpus"][0]["name"]) or named_gpu("A100")
        traced = trace(recipe, model_config(recipe.model), Layout(1, 1, 1), recipe.batch.micro_size, "bf16", gpu)
        self.found |= {"allocated_bytes": measured["peak_bytes"], "host_waits": measured["host_waits"]}
        self.found |= {"traced_bytes": traced["peak_bytes"], "estimated_bytes": traced["estimated_bytes"]}
        assert relative([traced["peak_bytes"]], [measured["peak_bytes"]]) < 0.05, "the trace is over 5% off"
        assert len(measured["host_waits"]) <= 2, "the host waits for the device more than twice"

    def _middle_record(self, recipe):
        records = []

        def keep(record):
            records.append(record)
            if len(records) == _WARM_UP + _TIMED:
                raise _Enough

        with contextlib.suppress(_Enough):
            self.ranks.train(recipe, each=keep)
        middle = sorted(records[_WARM_UP:], key=lambda record: record["tokens_per_s"])[_TIMED // 2]
        shown = "_ms", "tokens_per_s", "mfu", "peak_memory_bytes"
        self.found |= {key: value for key, value in middle.items() if key.endswith(shown)}
        return middle

    def _require_on_an_h100(self, least, most=None):
        if not self.shrunk and "H100" in "".join(gpu["name"] for gpu in self.ranks.node["gpus"]):
            missed = {key: self.found[key] for key, target in least.items() if self.found.get(key, target) < target}
            missed |= {key: self.found[key] for key, target in (most or {}).items() if self.found.get(key, 0) > target}
            assert not missed, f"{missed} misses the targets: at least {least}, at most {most}"

    def speed(self):
        middle = self._middle_record(recipe := self.large_recipe())
        theirs = self.found["transformers_tokens_per_s"] = {}
        for mode in ("eager",) if self.shrunk else ("eager", "compiled"):
            theirs[mode] = self._transformers_rate(recipe, mode)
            self.found["against_transformers"] = middle["tokens_per_s"] / max(theirs.values())
            self.save("it was stopped before Transformers had run compiled")
        self._require_on_an_h100(H100_TARGETS)

    def _post_training(self, make, preset):
        model, seq_len = ({"config": SMALL}, 256) if self.shrunk else ({"preset": preset}, 4096)
        recipe = make(self.scratch, model, seq_len, 2 if self.shrunk else 8, _WARM_UP + _TIMED)
        return recipe.override(
            {"train.precision": "bf16", "train.compile": not self.shrunk, "train.device": self.device}
        )

    def lora(self):
        """Llama 3 8B's shape on conversations, beside PEFT on the same rows."""
        recipe = self._post_training(post_training.lora_recipe, "llama3-8b")
        middle = self._middle_record(recipe.override({"train.iterations": 8}))
        self.save("it was stopped before PEFT had run")
        setting = "documents,2" if self.shrunk else "documents,4"
        theirs = list(baselines.peft_iterations(recipe, setting, self.device))[_WARM_UP:]
        self.found["peft_tokens_per_s"] = statistics.median(1000 * r["tokens"] / r["iteration_ms"] for r in theirs)
        self.found["against_peft"] = middle["tokens_per_s"] / self.found["peft_tokens_per_s"]
        self.found["memory_against_peft"] = middle["peak_memory_bytes"] / theirs[-1]["peak_memory_bytes"]
        self._require_on_an_h100({"against_peft": 1.3, "tokens_per_s": NEMO_TOKENS_PER_S}, {"memory_against_peft": 0.8})

    def dpo(self):
        """Llama 3.2 1B's shape, with the reference's cost. That includes compiling the forward pass."""
        recipe, marks = self._post_training(post_training.dpo_recipe, "llama3.2-1b"), []

        def mark(message):
            marks.append((time.perf_counter(), message))
            if isinstance(message, dict) and message["iteration"] == recipe.train.iterations:
                raise _Enough

        with contextlib.suppress(_Enough):
            self.ranks.train(recipe.override({"train.iterations": recipe.train.iterations + 1}), each=mark, other=mark)
        scoring, records = (
            [m for m in marks if isinstance(m[1], Scored)],
            [m[1] for m in marks if isinstance(m[1], dict)],
        )
        timed = records[_WARM_UP:]
        pairs, per_sample = (
            sum(each["pairs"] for each in timed),
            (scoring[-1][0] - scoring[0][0]) / scoring[-1][1].total,
        )
        seconds = sum(each["iteration_ms"] / 1000 + per_sample * each["global_batch_size"] for each in timed)
        self.found |= {"pairs_per_s": pairs / seconds, "peak_memory_bytes": timed[-1]["peak_memory_bytes"]}
        self.found["share_of_the_reference"] = per_sample * recipe.batch.global_size * len(timed) / seconds
        if not all(map(importlib.util.find_spec, ("trl", "datasets"))):
            self.found["note"] = "TRL is not installed, so there is no comparison"
            return
        self.save("it was stopped before TRL had run")
        theirs = baselines.trl_iterations(recipe, "2" if self.shrunk else "8", self.device)[_WARM_UP:]
        self.found["trl_pairs_per_s"] = sum(r["pairs"] for r in theirs) / sum(r["iteration_ms"] / 1000 for r in theirs)
        self.found["against_trl"] = self.found["pairs_per_s"] / self.found["trl_pairs_per_s"]
        self.found["memory_against_trl"] = timed[-1]["peak_memory_bytes"] / theirs[-1]["peak_memory_bytes"]
        self._require_on_an_h100({"against_trl": 1.5}, {"memory_against_trl": 0.6})

    def _transformers_rate(self, recipe, mode):
        """With bf16 weights and fused AdamW: less work than Packtrain's fp32 gradients and master weights."""
        from transformers import AutoConfig, AutoModelForCausalLM

        with torch.device(self.device):
            config = AutoConfig.for_model(**model_config(recipe.model).to_hf())
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            ids = torch.randint(SMALL["vocab_size"], (recipe.batch.global_size, recipe.data.seq_len))
        for layer in model.model.layers if mode == "compiled" else ():
            layer.forward = torch.compile(layer.forward)
        adam, times = torch.optim.AdamW(model.parameters(), lr=recipe.optim.lr, fused=True), []
        for _ in range(_WARM_UP + _TIMED):
            started = self.wait()
            for rows in ids.split(2):  # it holds all of a micro-batch's logits, in fp32
                model(input_ids=rows, labels=rows, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.optim.clip)
            adam.step()
            adam.zero_grad()
            times.append(self.wait() - started)
        return ids.numel() / statistics.median(times[_WARM_UP:])

    def save(self, error):
        outcome = {"passed": error is None, **({"error": error} if error else {}), **self.found}
        self.result.write_text(json.dumps(outcome))

    def run(self, name):
        self.result = self.scratch / f"{name}.json"
        try:
            getattr(self, name)()
        except Exception as error:
            traceback.print_exc()
            self.save(f"{type(error).__name__}: {error}"[:1000])
        else:
            self.save(None)


if __name__ == "__main__":
    check, device, size, scratch = sys.argv[1:]
    Checks(device, size == "shrunk", scratch).run(check)
