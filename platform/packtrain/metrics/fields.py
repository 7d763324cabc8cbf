"""The fields that Packtrain itself gives an iteration's record. Any other is a metric of the objective."""

from collections.abc import Mapping
from typing import Any

TIMERS = ("data", "compute", "communication", "optimizer", "saving")
WHOLE = (
    "iteration", "consumed_samples", "global_batch_size", "micro_batch_size", "tokens", "trained_tokens",
    "skipped_iterations", "nan_iterations", "peak_memory_bytes", "world_size", "tp", "pp", "dp", "validation_tokens",
    "seq_len", "computed_tokens",
)  # fmt: skip
REAL = (
    "time", "loss", "grad_norm", "lr", "loss_scale", "iteration_ms", *(f"{timer}_ms" for timer in TIMERS),
    "tokens_per_s", "tokens_per_s_per_device", "tflops_per_device", "mfu", "validation_loss", "validation_perplexity",
)  # fmt: skip
OF_EXPERTS = ("balance_loss", "max_expert_load", "idle_experts", "all_to_all_ms")  # only where the model has any
EXPERT_TOKENS_EVERY = 100  # iterations, since that field may have thousands of numbers
REPLICA_SPEEDS = "replica_speeds"  # only while rows are dealt by speed
FIELDS = {
    REPLICA_SPEEDS,
    *OF_EXPERTS,
    "expert_tokens",
    "ep",
    "cp",
    *WHOLE,
    *REAL,
    "skipped",
    "skip_cause",
    "digest",
    "sources",
    "ranks",
    "packed_ranks",
    "pairs",
    "validation_pairs",
}


def objective_metrics(record: Mapping[str, Any]) -> list[str]:
    """Return the names of the objective's training metrics in a record. A validation has each with `validation_`."""
    numbers = (name for name, value in record.items() if not isinstance(value, dict | list))
    return [name for name in numbers if name not in FIELDS and not name.startswith("validation_")]


def task_scores(record: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return a record's scores by task. In a run without tasks, `tasks` may be the name of an objective's metric."""
    return record["tasks"] if isinstance(record.get("tasks"), dict) else {}


def scale_of_the_loss(record: Mapping[str, Any]) -> float:
    """Return the size that a rounding error in the record's loss is relative to.

    A policy's loss sums terms of either sign, each about as large as an advantage. On fresh rollouts they cancel to 0.
    """
    return max(abs(record["loss"] or 0.0), 1.0 if "logprob_gap" in record else 1e-30)


def step_metrics(record: Mapping[str, Any]) -> dict[str, float | None]:
    """Return the metrics that `Trainer.step` was given for this iteration."""
    return record["metrics"] if isinstance(record.get("metrics"), dict) else {}


def completions_of(record: Mapping[str, Any]) -> list[dict[str, Any]]:
    return record["completions"] if isinstance(record.get("completions"), list) else []


def describe_task(name: str, scores: Mapping[str, Any]) -> str:
    if scores["accuracy"] is None:
        return f"{name}: the scores are not finite"
    if "cut_off_share" in scores:  # its answers were generated
        mean = format(scores["accuracy"], ".1%" if 0 <= scores["accuracy"] <= 1 else ".4g")
        return f"{name}: {mean} of {scores['items']:,}, with {scores['cut_off_share']:.0%} of the answers cut off"
    by_length = f", {scores['accuracy_norm']:.1%} by length" * (scores["accuracy_norm"] != scores["accuracy"])
    return (
        f"{name}: {scores['accuracy']:.1%} of {scores['items']:,}{by_length}, answer loss {scores['answer_loss']:.4f}"
    )


def expert_metrics(record: Mapping[str, Any]) -> list[str]:
    return [name for name in OF_EXPERTS if name in record]
