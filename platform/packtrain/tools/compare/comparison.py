"""Runs and logs on equal terms. Each is set against the first."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from packtrain.layout.gpus import Gpu
from packtrain.tools.compare.causes import causes
from packtrain.tools.compare.measured import Measured
from packtrain_models.config import ModelConfig

LEAST_NOISE = 0.02  # two starts of one job differ by this much, however steady each is
_SUSPECT_MFU = 0.7  # about what a bare matrix product reaches
_IRRELEVANT = ("run.", "track.", "profile.", "host", "core_flops", "cpu_mhz", "memory_bytes", "shared_memory")


def compare(runs: Sequence[Measured], config: ModelConfig | None, gpu: Gpu | None) -> dict[str, Any]:
    runs = [_with_hardware(run, config, gpu) for run in runs]
    tokens = max(run.tokens for run in runs)
    rows = [
        {
            "name": run.name,
            "devices": run.devices,
            "global_batch_size": run.batch,
            "tokens_per_sample": run.seq_len,
            "iteration_s": run.seconds,
            "tokens_per_s": run.rate * run.devices,
            "tokens_per_s_per_device": run.rate,
            "relative": run.rate / runs[0].rate,
            "seconds_for_same_tokens": run.seconds * tokens / run.tokens,
            "tflops_per_device": run.flops_per_token and run.flops_per_token * run.rate / 1e12,
            "mfu": run.mfu,
            "possible": None if run.mfu is None or not gpu else run.mfu <= 1,
            "scatter": run.scatter,
            "iterations_used": run.used,
            "iterations_dropped": run.dropped,
        }
        for run in runs
    ]
    return {
        "runs": rows,
        "same_tokens": round(tokens),
        "differences": {
            "recipe": _differences([run.settings for run in runs], partial=any(run.from_log for run in runs)),
            "environment": _differences(
                [run.environment for run in runs], partial=not all(r.environment for r in runs)
            ),
        },
        "explanation": [line for other in runs[1:] for line in _explain(runs[0], other)],
        "warnings": [line for run in runs for line in (*run.notes, *_doubts(run, config, gpu))],
    }


def _with_hardware(run: Measured, config: ModelConfig | None, gpu: Gpu | None) -> Measured:
    """Fill in a log's FLOPs from the model's config, and the MFU from the GPU's peak.

    A run folder has counted its own FLOPs, on its real documents.
    """
    if config and run.from_log:
        run = replace(run, flops_per_token=config.flops([run.seq_len], run.seq_len) / run.seq_len)
    if gpu and run.flops_per_token and run.environment.get("device") != "cpu":
        run = replace(run, mfu=run.flops_per_token * run.rate / _peak(run, gpu))
    return run


def _peak(run: Measured, gpu: Gpu) -> float:
    return gpu.flops("bf16" if run.from_log else run.settings["train.precision"])


def _differences(described: Sequence[dict[str, Any]], partial: bool) -> dict[str, list[Any]]:
    """Return the keys whose values differ. With `partial`, a key that one side lacks is unknown there, not unset."""
    found = {}
    for key in sorted({key for each in described for key in each}):
        values = [each.get(key) for each in described]
        known = [value for value in values if value is not None or not partial]
        if not key.startswith(_IRRELEVANT) and any(value != known[0] for value in known):
            found[key] = values
    return found


def _explain(first: Measured, second: Measured) -> Iterator[str]:
    slow, fast = sorted((first, second), key=lambda run: run.rate)
    ratio = fast.rate / slow.rate
    noise = max(LEAST_NOISE, math.hypot(slow.scatter, fast.scatter))
    unit = "GPU" if all(run.from_log or run.environment.get("device") == "cuda" for run in (slow, fast)) else "device"
    rates = f"{fast.rate:,.0f} against {slow.rate:,.0f} tokens/s"
    if level := ratio - 1 <= noise:
        yield (
            f"{first.name} and {second.name} are equally fast for each {unit}: the gap of {ratio - 1:.1%} "
            f"({rates}) is within the noise of {noise:.1%}."
        )
    else:
        yield f"{fast.name} is {ratio:.2f}x faster for each {unit} than {slow.name}: {rates} (noise {noise:.1%})."
    short, long = sorted((first, second), key=lambda run: run.seconds)
    if (short is slow or level) and long.seconds / short.seconds - 1 > noise:
        reasons = []
        if short.batch < long.batch:
            reasons.append(f"its global batch is {short.batch} against {long.batch}")
        if short.seq_len < 0.98 * long.seq_len:
            reasons.append(f"its samples have {short.seq_len:,} tokens against {long.seq_len:,}")
        if short.devices > long.devices:
            reasons.append(f"it has {short.devices} {unit}s against {long.devices}")
        if reasons:
            yield (
                f"{short.name} has the shorter iteration ({short.seconds:.4g} s against {long.seconds:.4g} s) only "
                f"because {' and '.join(reasons)}."
            )
    if slow.devices != fast.devices:
        less, more = sorted((first, second), key=lambda run: run.rate * run.devices)
        overall = more.rate * more.devices / (less.rate * less.devices)
        yield f"In all, {more.name} trains {overall:.2f}x as fast, on {more.devices} {unit}s against {less.devices}."
    if not level:
        yield from causes(slow, fast)


def _doubts(run: Measured, config: ModelConfig | None, gpu: Gpu | None) -> Iterator[str]:
    if run.used < 3:
        yield f"{run.name} has only {run.used} steady iterations, too few to know its noise."
    if gpu and not run.flops_per_token:
        yield f"For {run.name}'s MFU, add --model."
    if not (gpu and run.from_log and run.mfu and run.mfu > _SUSPECT_MFU):
        return
    needed = run.mfu * _peak(run, gpu) / 1e12
    peak = _peak(run, gpu) / 1e12
    about = f"{run.name}: about {float(f'{run.rate:.2g}'):,.0f} tokens/s for each GPU"
    if run.mfu > 1:
        text = (
            f"{about} would need {needed:.0f} TFLOP/s, more than the {gpu.name}'s {peak:.0f} TFLOP/s, so the logged "
            "count cannot be right for that model."
        )
    else:
        text = f"{about} would be {run.mfu:.0%} of the {gpu.name}'s {peak:.0f} TFLOP/s, which is hard to believe."
    if config and run.seq_len == run.settings.get(
        "model.config.max_position_embeddings", config.max_position_embeddings
    ):
        text += (
            f" Its {run.seq_len:,} tokens a sample are the model's maximum positions, which Megatron-LLaMA counts "
            "whatever the real sequence length; give that with --seq-len."
        )
    yield text
