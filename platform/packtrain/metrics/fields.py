"""The fields that Packtrain itself gives an iteration's record. Any other is a metric of the objective."""

from collections.abc import Mapping
from typing import Any

PHASES = ("data", "compute", "communication", "optimizer", "saving")
WHOLE = (
    "iteration", "consumed_samples", "global_batch_size", "micro_batch_size", "tokens", "trained_tokens",
    "skipped_iterations", "nan_iterations", "peak_memory_bytes", "world_size", "tp", "pp", "dp", "validation_tokens",
    "seq_len",
)  # fmt: skip
REAL = (
    "time", "loss", "grad_norm", "lr", "loss_scale", "iteration_ms", *(f"{phase}_ms" for phase in PHASES),
    "tokens_per_s", "tokens_per_s_per_device", "tflops_per_device", "mfu", "validation_loss", "validation_perplexity",
)  # fmt: skip
OF_EXPERTS = ("balance_loss", "max_expert_load", "idle_experts", "all_to_all_ms")  # only where the model has any
EXPERT_TOKENS_EVERY = 100  # iterations, since that field may have thousands of numbers
FIELDS = {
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
    """In training. Each is also in a validation, after `validation_`."""
    return [name for name in record if name not in FIELDS and not name.startswith("validation_")]


def expert_metrics(record: Mapping[str, Any]) -> list[str]:
    return [name for name in OF_EXPERTS if name in record]
