"""What the bits of an exact run depend on. Each checkpoint keeps it, so that a continuation can tell what changed."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from packtrain.node.launch import LayoutPlan
from packtrain_models.devices.sizes import DEVICES

ExactnessConditions = dict[str, Any]
# Raise this whenever a change to Packtrain gives exact runs other bits. A test in `tests/released/` pins some.
NUMERICS_VERSION = 3
_LIBRARIES = ("torch", "deepspeed")
_FROM_THE_LAYOUT = ("parallel.", "memory.", "batch.", "the samples")


def conditions(plan: LayoutPlan, nodes: Collection[Mapping[str, Any]]) -> ExactnessConditions | None:
    """Return what the bits of the run depend on, or None unless it is exact. `nodes` holds each node's facts."""
    recipe = plan.run.recipe
    if not recipe.train.exact:
        return None

    def of_nodes(values: Iterator[Any]) -> str:
        return ", ".join(sorted({str(each) for each in values}))

    libraries = _LIBRARIES if plan.run.config.implementation == "native" else (*_LIBRARIES, "transformers")
    on_host = plan.run.device == "cpu" or recipe.memory.offload
    second_model = plan.scoring and plan.scoring.second_model
    splits_tokens = recipe.parallel.sequence and plan.layout.tensor > 1  # it matters only to parts from outside
    return {
        "micro_sizes": {str(start): size for start, size in plan.micro_sizes.items()},
        "train.exact_tensor": plan.leaves,
        "the teacher's leaves": second_model.plan.leaves if second_model else None,
        "parallel.context": plan.layout.context,
        "long_samples": {str(start): _long_sample_method(plan, start) for start in plan.micro_sizes},
        "parallel.sequence": splits_tokens and not plan.run.config.architecture.takes_leaves,
        "the version of Packtrain's numerics": NUMERICS_VERSION,
        "memory.offload": recipe.memory.offload and plan.run.device == "cuda",
        "train.precision": plan.run.precision,
        "the GPU": of_nodes(gpu["name"] for node in nodes for gpu in node["gpus"]),
        "the packages of GPU kernels": of_nodes(each for node in nodes for each in node.get("kernel_packages", ())),
        "the CPU": of_nodes(cpu_name(node) for node in nodes if on_host),
        "CUDA's version": of_nodes(node["cuda"] for node in nodes if plan.run.device == "cuda"),
        **{f"{name}'s version": of_nodes(node["packages"].get(name) for node in nodes) for name in libraries},
    }


def _long_sample_method(plan: LayoutPlan, start: int) -> str | None:
    """Describe how a phase's samples are computed a part at a time, or return None if they are computed whole.

    Without flash attention, a sliding window over a long sample is computed in parts.
    """
    if (tiles := plan.tiles(start)) > 1:
        return f"in {tiles} tiles"
    length = plan.run.data.phase(start).seq_len
    lacks_flash = plan.run.device == "cpu" or plan.run.precision == "fp32"
    is_long = any(DEVICES[plan.run.device].is_too_long_for_a_mask(length, window) for window in plan.run.config.windows)
    return "with their window in bands" if lacks_flash and is_long else None


def cpu_name(node: Mapping[str, Any]) -> str:
    switched = " and PACKTRAIN_MATMUL=torch" if node.get("onednn_is_switched_off") else ""
    return f"{node['cpu']} with {node['cpu_capability']}{switched}"


def kind_of_device(kept: ExactnessConditions | None) -> str | None:
    """Return the name of the GPU, or else of the CPU, that an exact run has had so far."""
    return kept.get("the GPU") or kept.get("the CPU") if kept else None


def kept_micro_sizes(kept: ExactnessConditions | None) -> dict[int, int]:
    return {int(start): size for start, size in kept["micro_sizes"].items()} if kept else {}


def with_earlier_micro_sizes(
    now: ExactnessConditions | None, before: ExactnessConditions | None
) -> ExactnessConditions | None:
    """Add the micro-batch sizes of earlier phases that had another layout, since a replay needs those too."""
    if now is None or before is None:
        return now
    first = min(kept_micro_sizes(now))
    earlier = {start: size for start, size in before["micro_sizes"].items() if int(start) < first}
    return now | {"micro_sizes": earlier | now["micro_sizes"]}


def changes(
    before: ExactnessConditions | None, now: ExactnessConditions | None, iteration: int, restarts: bool = False
) -> list[str]:
    """Return a line for each condition that differs, for a run that goes on with this iteration.

    `restarts`: whether its recipe has a new layout from there, so that only the machines can differ from the plan.
    """
    if before is None or now is None:
        return [] if before is now else [f"train.exact: {before is not None} before, {now is not None} now".lower()]

    def with_micro_size(each: ExactnessConditions) -> ExactnessConditions:
        sizes = kept_micro_sizes(each)
        begun = max((start for start in sizes if start <= iteration), default=min(sizes))
        computed = each["long_samples"].get(str(begun)) or "whole"
        of_the_phase = {"batch.micro_size": sizes[begun], "the samples are computed": computed}
        return each | {"micro_sizes": None, "long_samples": None} | of_the_phase

    before = with_micro_size(before)
    now = with_micro_size(now)
    keys = [key for key in now if not (restarts and key.startswith(_FROM_THE_LAYOUT))]
    return [f"{key}: {before.get(key)} before, {now[key]} now" for key in keys if before.get(key) != now[key]]
