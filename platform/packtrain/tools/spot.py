"""Turning EC2's notice of a spot interruption into a drain of the Ray node. Nothing in Ray watches for that notice."""

from __future__ import annotations

import time
from datetime import datetime

import requests

from packtrain.cluster.connection import Connection
from packtrain.errors import InputError

_NOTICE_SECONDS = 120.0  # that EC2 gives
_TOKEN_SECONDS = 60


def read_notice(address: str) -> float | None:
    """Return the time at which the instance will be taken away, or None without a notice. It speaks IMDSv2."""
    with requests.Session() as session:
        session.trust_env = False  # a proxy would answer for another machine
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": str(_TOKEN_SECONDS)}
        token = session.put(f"{address}/latest/api/token", headers=lifetime, timeout=2, allow_redirects=False)
        token.raise_for_status()
        answer = session.get(
            f"{address}/latest/meta-data/spot/instance-action",
            headers={"X-aws-ec2-metadata-token": token.text},
            timeout=2,
            allow_redirects=False,
        )
    if answer.status_code == 404:
        return None
    answer.raise_for_status()
    try:
        return datetime.fromisoformat(answer.json()["time"]).timestamp()
    except (ValueError, KeyError, TypeError):  # a notice that cannot be read is still a notice
        return time.time() + _NOTICE_SECONDS


def watch(address: str, node_id: str | None, interval: float) -> dict[str, object]:
    """Wait for a spot notice, and then drain the node. `node_id` defaults to this machine's node."""
    address = address.rstrip("/")
    try:
        deadline = read_notice(address)
    except requests.RequestException as error:
        raise InputError(f"--metadata-address {address} does not answer as EC2's does ({error}); check it") from None
    with Connection() as connection:
        if connection.embedded:
            raise InputError("there is no Ray node to drain; set RAY_ADDRESS to the head's HOST:PORT")
        connection.open()
        from packtrain.cluster import ray_internals

        drain = ray_internals.drainer(node_id)
    while deadline is None:  # disconnected, so that no idle driver keeps the autoscaler from removing the node
        time.sleep(interval)
        try:
            deadline = read_notice(address)
        except requests.RequestException:
            continue
    return {"node": drain(deadline, "EC2 gave notice of a spot interruption"), "deadline": deadline}
