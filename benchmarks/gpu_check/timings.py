"""The checks of speed and memory against baselines, each imported only once Packtrain's figures are stored."""

import contextlib
import gc
import importlib.util
import statistics
import time

import torch

from benchmarks import post_training_recipes
from benchmarks.gpu_check.bench import SMALL, relative
from packtrain.data.order.samples import Samples
from packtrain.data.prepare import prepare_data
from packtrain.node.messages import Scored
from packtrain_models.families.presets import PRESETS

H100_TARGETS = {"against_transformers": 1.3, "mfu": 0.5}
NEMO_TOKENS_PER_S = 12_473  # what NeMo Automodel reports for Llama 3 8B with LoRA on one H100
_WARM_UP, _TIMED = 2, 4
_SHOWN = "_ms", "tokens_per_s", "mfu", "peak_memory_bytes"


class _Enough(Exception):
    """Ends a run before its last checkpoint, which at full size would be 15 GB."""


def first_records(bench, recipe, count=_WARM_UP + _TIMED, other=lambda message: None):
    records = []

    def keep(record):
        records.append(record)
        if len(records) == count:
            raise _Enough

    with contextlib.suppress(_Enough):
        bench.ranks.train(recipe.override({"train.iterations": count + 1}), each=keep, other=other)
    return records


def _middle(records):
    """The figures of the median iteration, among the last few."""
    middle = sorted(records[-_TIMED:], key=lambda record: record["tokens_per_s"])[_TIMED // 2]
    return {key: value for key, value in middle.items() if key.endswith(_SHOWN)}


def _require_on_an_h100(bench, least, most=None):
    if not bench.shrunk and "H100" in "".join(gpu["name"] for gpu in bench.ranks.node["gpus"]):
        missed = {key: bench.found[key] for key, target in least.items() if bench.found[key] < target}
        missed |= {key: bench.found[key] for key, target in (most or {}).items() if bench.found[key] > target}
        assert not missed, f"{missed} misses the targets: at least {least}, at most {most}"


def _lacks(bench, *modules):
    if missing := [name for name in modules if not importlib.util.find_spec(name)]:
        bench.store(skipped=f"measured, but not compared, since {' and '.join(missing)} cannot be imported")
    return missing


def _free_the_baseline(bench):
    gc.collect()
    if bench.device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def _against_transformers(bench, recipe, modes=("eager", "compiled")):
    bench.store(**_middle(first_records(bench, recipe)))
    theirs = {}
    for mode in modes[:1] if bench.shrunk else modes:
        theirs[mode] = _transformers_rate(bench, recipe, mode)
        ratio = bench.found["tokens_per_s"] / max(theirs.values())
        bench.store(transformers_tokens_per_s=theirs, against_transformers=ratio)
        _free_the_baseline(bench)


def speed(bench):
    """One document a sample, which takes cuDNN's attention from Hopper on."""
    _against_transformers(bench, bench.large_recipe())
    _require_on_an_h100(bench, H100_TARGETS)


def packed(bench):
    """Packed documents, which take flash attention's kernel for variable lengths."""
    _against_transformers(bench, bench.large_recipe(packed=True))
    _require_on_an_h100(bench, H100_TARGETS)


def experts(bench):
    """Four layers of Qwen3-30B-A3B, whose state fills most of one H100, beside Transformers' grouped products."""
    small = {"model_type": "qwen3_moe", "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    model = (
        {"config": SMALL | small} if bench.shrunk else {"preset": "qwen3-30b-a3b", "config": {"num_hidden_layers": 4}}
    )
    settings = {"model": model | {"tokenizer": "bytes"}, "moe.balance": "global", "batch.micro_size": 2}
    _against_transformers(bench, bench.large_recipe().override(settings), modes=("eager",))


def parallel(bench):
    """TP2 and DP2 beside one GPU, on the same batches."""
    if bench.device == "cuda" and len(bench.ranks.node["gpus"]) < 2:
        return bench.store(skipped="skipped, since it needs two GPUs")
    recipe, losses = bench.large_recipe(), {}
    for name, layout in (("one", {}), ("tp2", {"tensor": 2, "sequence": True}), ("dp2", {"data": 2})):
        records = first_records(bench, recipe.override({"parallel": layout, "run.dir": f"{recipe.run.dir}-{name}"}))
        losses[name] = [record["loss"] for record in records]
        bench.store(**{name: _middle(records) | {"loss_error": relative(losses[name], losses["one"])}})
    for name in ("tp2", "dp2"):
        assert bench.found[name]["loss_error"] < 5e-3, f"{name} takes another path: {losses}"


def _post_training(bench, make, preset):
    """Its first micro-batches are one sample each, for comparing memory. Then `auto` takes over, for speed."""
    model, seq_len = ({"config": SMALL}, 256) if bench.shrunk else ({"preset": preset}, 4096)
    recipe = make(bench.scratch, model, seq_len, 2 if bench.shrunk else 8, _WARM_UP + _TIMED)
    settings = {"train.precision": "bf16", "train.compile": not bench.shrunk, "train.device": bench.device}
    phase = {"start": _WARM_UP + 1, "set": {"batch.micro_size": "auto"}}
    return recipe.override(settings | {"batch.micro_size": 1, "phases": [phase]})


def lora(bench):
    """Llama 3 8B's shape on conversations, beside PEFT on the same rows."""
    recipe = _post_training(bench, post_training_recipes.lora_recipe, "llama3-8b")
    records = first_records(bench, recipe, _WARM_UP + 1 + _TIMED)
    bench.store(**_middle(records), memory_at_one_sample=records[_WARM_UP - 1]["peak_memory_bytes"])
    if _lacks(bench, "peft"):
        return
    from benchmarks.post_training_baselines import peft_iterations

    rates = {}
    for setting in ("packed,1", "documents,2" if bench.shrunk else "documents,8"):
        theirs = list(peft_iterations(recipe, setting, bench.device))[_WARM_UP:]
        rates[setting] = statistics.median(1000 * each["tokens"] / each["iteration_ms"] for each in theirs)
        if setting == "packed,1":  # as many tokens a micro-batch as ours
            bench.store(memory_against_peft=bench.found["memory_at_one_sample"] / theirs[-1]["peak_memory_bytes"])
        bench.store(peft_tokens_per_s=rates, against_peft=bench.found["tokens_per_s"] / max(rates.values()))
        _free_the_baseline(bench)
    _require_on_an_h100(bench, {"against_peft": 1.3, "tokens_per_s": NEMO_TOKENS_PER_S}, {"memory_against_peft": 0.8})


def qlora(bench):
    """Llama 3.2 1B's shape in four bits, beside our own LoRA in bf16, and beside PEFT over bitsandbytes."""
    if _lacks(bench, "bitsandbytes"):
        return
    from tests.support.reference import make_model

    recipe = _post_training(bench, post_training_recipes.lora_recipe, "llama3.2-1b")
    folder = make_model(bench.scratch / "qlora", SMALL if bench.shrunk else PRESETS["llama3.2-1b"])
    recipe = recipe.override({"model": {"source": folder, "tokenizer": "bytes"}})
    wide = _middle(first_records(bench, recipe, _WARM_UP + 1 + _TIMED))
    records = first_records(bench, recipe := recipe.override({"model.quantize": "nf4"}), _WARM_UP + 1 + _TIMED)
    bench.store(**_middle(records), against_bf16=_middle(records)["tokens_per_s"] / wide["tokens_per_s"])
    if _lacks(bench, "peft", "accelerate"):
        return
    from benchmarks.post_training_baselines import peft_iterations

    theirs = list(peft_iterations(recipe, "packed,1", bench.device))
    rate = statistics.median(1000 * each["tokens"] / each["iteration_ms"] for each in theirs[_WARM_UP:])
    bench.store(
        against_peft=bench.found["tokens_per_s"] / rate,
        memory_against_peft=records[_WARM_UP - 1]["peak_memory_bytes"] / theirs[-1]["peak_memory_bytes"],
        loss_error=relative([records[0]["loss"]], [theirs[0]["loss"]]),
    )
    assert bench.found["loss_error"] < 5e-3, "the first loss is not that of Transformers' four-bit model"
    _require_on_an_h100(bench, {"against_peft": 1.2, "against_bf16": 0.85}, {"memory_against_peft": 0.75})


def dpo(bench):
    """Llama 3.2 1B's shape, with the reference's cost. That includes compiling the forward pass."""
    recipe, scoring = _post_training(bench, post_training_recipes.dpo_recipe, "llama3.2-1b"), []

    def mark(message):
        if isinstance(message, Scored):
            scoring.append((time.perf_counter(), message.total))

    records = first_records(bench, recipe, _WARM_UP + 1 + _TIMED, mark)
    timed, per_sample = records[-_TIMED:], (scoring[-1][0] - scoring[0][0]) / scoring[-1][1]
    for_the_reference = per_sample * recipe.batch.global_size * _TIMED
    seconds = sum(each["iteration_ms"] / 1000 for each in timed) + for_the_reference
    bench.store(
        pairs_per_s=sum(each["pairs"] for each in timed) / seconds,
        share_of_the_reference=for_the_reference / seconds,
        memory_at_one_sample=records[_WARM_UP - 1]["peak_memory_bytes"],
    )
    if _lacks(bench, "trl", "datasets"):
        return
    from benchmarks.post_training_baselines import trl_iterations

    rates = {}
    for setting in ("2,precomputed", "4,resident" if bench.shrunk else "8,resident"):
        begun, *theirs = trl_iterations(recipe, setting, bench.device)
        rates[setting] = sum(each["pairs"] for each in theirs) / (theirs[-1]["time"] - begun["time"])
        if setting == "2,precomputed":  # the two pairs that one of our samples holds, and like us no second model
            bench.store(memory_against_trl=bench.found["memory_at_one_sample"] / theirs[-1]["peak_memory_bytes"])
        bench.store(trl_pairs_per_s=rates, against_trl=bench.found["pairs_per_s"] / max(rates.values()))
        _free_the_baseline(bench)
    _require_on_an_h100(bench, {"against_trl": 1.5})


def _transformers_rate(bench, recipe, mode):
    """With bf16 weights and fused AdamW: less work than Packtrain's fp32 gradients and master weights."""
    from benchmarks.hf_models import load_model, micro_batches

    model, data = load_model(recipe, bench.device, torch.bfloat16), prepare_data(recipe, SMALL["vocab_size"])
    for layer in model.model.layers if mode == "compiled" else ():
        layer.forward = torch.compile(layer.forward)
    adam, rates = torch.optim.AdamW(model.parameters(), lr=recipe.optim.lr, fused=True), []
    wait = torch.get_device_module(bench.device).synchronize
    for iteration in range(1, _WARM_UP + _TIMED + 1):
        rows = Samples(data.plan, data.root).train(data.plan.phase(iteration).samples(iteration))
        batches = list(micro_batches(rows, "packed,2", bench.device))  # it holds a micro-batch's logits, in fp32
        wait()
        started = time.perf_counter()
        for inputs in batches:
            model(**inputs).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.optim.clip)
        adam.step()
        adam.zero_grad()
        wait()
        rates.append(rows.tokens / (time.perf_counter() - started))
    return statistics.median(rates[_WARM_UP:])
