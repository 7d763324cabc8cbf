"""What the bits of an exact run depend on. Each checkpoint keeps it, so that a continuation can tell what changed."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from packtrain.node.messages import Launch
from packtrain_models.placement import Position, even_split

Conditions = dict[str, Any]
_LIBRARIES = ("torch", "deepspeed")
# Raise it with any change to Packtrain that gives an exact run other bits. A test in `tests/released/` pins those.
NUMERICS_VERSION = 1
_BEFORE_IT_WAS_STORED = {"the version of Packtrain's numerics": 1, "parallel.expert": 1}


def conditions(launch: Launch, nodes: Collection[Mapping[str, Any]]) -> Conditions | None:
    """`nodes` holds each one's facts. None unless the run is exact."""
    recipe = launch.recipe
    if not recipe.train.exact:
        return None

    def of_nodes(values: Iterator[Any]) -> str:
        return ", ".join(sorted({str(each) for each in values}))

    libraries = _LIBRARIES if launch.config.implementation == "native" else (*_LIBRARIES, "transformers")
    on_host = launch.device == "cpu" or recipe.memory.offload
    return {
        "micro_sizes": {str(start): size for start, size in launch.micro_sizes.items()},
        "parallel.tensor": launch.layout.tensor,
        "the MLP's split": _uneven_mlp_split(launch),
        "parallel.pipeline": launch.layout.pipeline,
        "parallel.expert": launch.layout.expert,
        "parallel.sequence": launch.token_multiple > 1,
        "the version of Packtrain's numerics": NUMERICS_VERSION,
        "memory.offload": recipe.memory.offload,
        "train.precision": launch.precision,
        "the GPU": of_nodes(gpu["name"] for node in nodes for gpu in node["gpus"]),
        "the CPU": of_nodes(_cpu(node) for node in nodes if on_host),
        "CUDA's version": of_nodes(node["cuda"] for node in nodes if launch.device == "cuda"),
        **{f"{name}'s version": of_nodes(node["packages"].get(name) for node in nodes) for name in libraries},
    }


def _uneven_mlp_split(launch: Launch) -> list[int] | None:
    """None where it is the even one, which earlier releases always took."""
    ranks = launch.layout.tensor
    cuts = (cut for spec in launch.config.base_parameters.values() for cut in spec.placement.cuts)
    for units in dict.fromkeys(section for cut in cuts for section in cut.sections if section.aligned):
        aligned = [len(units.held_at(Position(ranks, rank))) for rank in range(ranks)]
        if aligned != [len(even_split(units.count, ranks, rank)) for rank in range(ranks)]:
            return aligned
    return None


def _cpu(node: Mapping[str, Any]) -> str:
    switched = " and PACKTRAIN_MATMUL=torch" if node.get("onednn_is_switched_off") else ""
    return f"{node['cpu']} with {node['cpu_capability']}{switched}"


def kept_micro_sizes(kept: Conditions | None) -> dict[int, int]:
    return {int(start): size for start, size in kept["micro_sizes"].items()} if kept else {}


def changes(before: Conditions | None, now: Conditions | None, iteration: int) -> list[str]:
    """A line for each condition that differs, for a run that goes on with this iteration."""
    if before is None or now is None:
        return [] if before is now else [f"train.exact: {before is not None} before, {now is not None} now".lower()]

    def with_micro_size(each: Conditions) -> Conditions:
        sizes = kept_micro_sizes(each)
        begun = max((start for start in sizes if start <= iteration), default=min(sizes))
        return each | {"micro_sizes": None, "batch.micro_size": sizes[begun]}

    before = with_micro_size(_BEFORE_IT_WAS_STORED | before)
    now = with_micro_size(now)
    return [f"{key}: {before.get(key)} before, {value} now" for key, value in now.items() if before.get(key) != value]
