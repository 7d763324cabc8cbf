"""The actors of a run that hold no device."""

from __future__ import annotations

from typing import Any

import ray


def helper_actor(
    kind: type, node: str | None = None, concurrency_groups: dict[str, int] | None = None, **options: Any
) -> Any:
    """Return the class as a Ray actor class that is pinned to this node, by default the driver's.

    Unless its strategy is stated, Ray puts an actor in its caller's placement group, as a Tune trial has one, and there
    it could reach no other node.
    """
    on_the_node = {"ray.io/node-id": node or ray.get_runtime_context().get_node_id()}
    fixed = {
        "num_cpus": 0,
        "label_selector": on_the_node,
        "scheduling_strategy": "DEFAULT",
        "enable_task_events": False,
    }
    return ray.remote(concurrency_groups=concurrency_groups)(kind).options(**fixed, **options)
