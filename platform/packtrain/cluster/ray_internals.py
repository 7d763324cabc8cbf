"""Every use of Ray's private API. The tests of the cluster cover each."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import ray
from ray._private import state
from ray._private.authentication import authentication_constants, authentication_utils

from packtrain.cluster.lazy_dashboard import LazyDashboard
from packtrain.errors import InputError, RunError

TOKEN_COOKIE = authentication_constants.AUTHENTICATION_TOKEN_COOKIE_NAME  # the dashboard sets it at sign-in
_OBJECT_STORE_BYTES = 256 << 20  # tokenised parts and slices of snapshots pass through it, a few megabytes each


def ensure_token() -> None:
    """Make the user's token in ~/.ray, as `ray.init` would, unless there is one or authentication is off."""
    from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled

    ensure_token_if_auth_enabled(create_token_if_missing=True)


def dashboard_accepts(token: str) -> bool:
    """Return whether the dashboard would serve a request with this token. With authentication off, it serves any."""
    if not authentication_utils.is_token_auth_enabled():
        return True
    return bool(token) and token.isascii() and authentication_utils.validate_request_token(f"Bearer {token}")


def start_node(settings: dict[str, Any], scratch: Path) -> tuple[dict[str, str], Callable[[], None] | None]:
    """Start a node's processes, which die with this one. Returns its facts, and what serves a head's dashboard."""
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class Prompt(Node):
        def start_api_server(self, **_: Any) -> None:
            """Skip the dashboard, for which Ray would wait seconds before the node can be used."""
            self._webui_url = ""

    head = settings["gcs_address"] is None
    defaults = {
        "node_ip_address": "127.0.0.1",
        "object_store_memory": _OBJECT_STORE_BYTES,
        "include_dashboard": False,
        "dashboard_host": "127.0.0.1",
        "dashboard_port": None,  # the first that is free from 8265 on
        "include_log_monitor": False,
        "no_monitor": True,
        # Ray's own choice of these names races when several nodes start on one machine.
        "raylet_socket_name": f"{scratch}/raylet",
        "plasma_store_socket_name": f"{scratch}/plasma",
        "node_manager_port": 0,
        "min_worker_port": 0,
        "max_worker_port": 0,
        "dashboard_agent_listen_port": 0,
    }
    node = Prompt(RayParams(**(defaults | settings)), head=head, shutdown_at_exit=False, spawn_reaper=True)
    ray._private.utils.write_ray_address(node.gcs_address, node.temp_dir)  # where a job looks for its cluster

    def start_dashboard() -> str:
        Node.start_api_server(node, include_dashboard=True, raise_on_failure=False)
        return node.webui_url or ""

    serve_dashboard = None
    if settings.get("include_dashboard"):
        dashboard = LazyDashboard()
        node.get_gcs_client().internal_kv_put(b"webui:url", dashboard.address.encode(), True, b"dashboard")
        serve_dashboard = functools.partial(dashboard.serve, start_dashboard)
    return {"address": node.gcs_address, "node_id": node.node_id}, serve_dashboard


def address_of_auto() -> str | None:
    """Return the address at which `ray.init("auto")` would look for its cluster, or None."""
    with contextlib.suppress(ConnectionError):
        return ray._private.services.canonicalize_bootstrap_address("auto")
    return None


def forwards_actors_output() -> bool:
    """Return whether this process prints what its actors print, as after a `ray.init` with its default settings."""
    thread = getattr(ray._private.worker.global_worker, "logger_thread", None)
    return bool(thread and thread.is_alive())


def dashboard_address() -> str | None:
    """Return the address of the cluster's dashboard, or None until that is up."""
    return ray._private.services.get_webui_url_from_internal_kv() or None


def on_loopback() -> contextlib.AbstractContextManager[object]:
    """Have this process listen on loopback. Ray reads the variable for that only when it is imported."""
    return mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False)


def silent_raylets() -> contextlib.AbstractContextManager[object]:
    """Silence the raylets, which print every worker's and node's death. The run's log tells that better, and once."""
    return mock.patch.object(ray._private.worker, "_worker_logs_enabled", False)


def available_resources() -> dict[str, dict[str, float]]:
    return state.available_resources_per_node()


def draining_nodes() -> set[str]:
    """Return the ids of the nodes that have a drain or preemption notice."""
    return set(state.state.get_draining_nodes())


def drainer(node_id: str | None) -> Callable[[float, str], str]:
    """Return a function that gives a node, by default this process's, notice of its preemption at a given time.

    The function returns the node's id, and works after this process has disconnected.
    """
    from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

    address = ray.get_runtime_context().gcs_address
    node = node_id or ray.get_runtime_context().get_node_id()
    if node not in {each["NodeID"] for each in ray.nodes() if each["Alive"]}:
        raise InputError(f"--node-id {node} is no living node of the cluster; `ray list nodes` shows them")

    def drain(deadline: float, message: str) -> str:
        client = ray._raylet.GcsClient(address=address)
        accepted, refusal = client.drain_node(node, DRAIN_NODE_REASON_PREEMPTION, message, int(deadline * 1000))
        if not accepted:
            raise RunError(f"Ray refused to drain node {node}: {refusal}")
        return node

    return drain
