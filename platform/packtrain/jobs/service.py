"""Ray's job service: submitting a recipe, and asking after it."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import requests

import packtrain_models
from packtrain.credentials import redact
from packtrain.errors import InputError, RunError

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
# Ray would kill a job 3 seconds after `ray job stop`, before it has written its checkpoint.
JOB_VARIABLES = {"RAY_JOB_STOP_WAIT_TIME_S": "600"}


class JobService:
    def __init__(self, address: str | None) -> None:
        address = address or os.environ.get("RAY_API_SERVER_ADDRESS") or _dashboard_in("RAY_ADDRESS")
        self.address = (address if "://" in address else f"http://{address}").rstrip("/")
        if not self.address.startswith(("http://", "https://")):
            raise InputError(f"{redact(address)} is not a dashboard's address; give one such as {DEFAULT_ADDRESS}")
        from ray.job_submission import JobSubmissionClient

        logging.getLogger("ray.dashboard.modules.dashboard_sdk").setLevel(logging.ERROR)
        logging.getLogger("ray._private.runtime_env.packaging").setLevel(logging.ERROR)
        # Ray's client lets these variables win over its argument.
        hidden = {name: os.environ.pop(name, None) for name in ("RAY_API_SERVER_ADDRESS", "RAY_ADDRESS")}
        try:
            with self._asking(InputError):
                self._client = JobSubmissionClient(self.address)
        finally:
            os.environ.update({name: value for name, value in hidden.items() if value is not None})

    @contextlib.contextmanager
    def _asking(self, failure: type[Exception] = RunError) -> Iterator[None]:
        from ray.exceptions import AuthenticationError

        try:
            yield
        except AuthenticationError:
            raise InputError(
                f"the Ray cluster at {redact(self.address)} refused the token; put the cluster's token in "
                "RAY_AUTH_TOKEN or ~/.ray/auth_token (`ray get-auth-token` on the head prints it)"
            ) from None
        except (OSError, RuntimeError, requests.RequestException) as error:
            problem = f"Ray's job service at {self.address} cannot be used ({str(error).strip()[:300]})"
            raise failure(redact(f"{problem}; check the address of the dashboard, and any port forward")) from None

    def submit(self, folder: Path, arguments: str, run_dir: str) -> str:
        """Run `packtrain ARGUMENTS` in a copy of `folder`, with this very code. Returns the job's id."""
        name = re.sub(r"[^\w.-]+", "-", run_dir.rsplit("/", 1)[-1], flags=re.ASCII)[:40]
        environment = {
            "working_dir": str(folder),
            "py_modules": [str(Path(__file__).parents[1]), packtrain_models.__path__[0]],
            "env_vars": dict(JOB_VARIABLES),
        }
        with self._asking():
            return self._client.submit_job(
                entrypoint=f"python -m packtrain {arguments}",
                submission_id=f"packtrain-{name}-{uuid.uuid4().hex[:8]}",
                runtime_env=environment,
                metadata={"run_dir": run_dir},
            )

    def describe(self, job: str) -> dict[str, Any]:
        with self._asking():
            details = self._client.get_job_info(job)
        return {"status": details.status.value, "message": details.message or "", "code": details.driver_exit_code}

    def log(self, job: str) -> str:
        with self._asking():
            return self._client.get_job_logs(job)

    def follow(self, job: str) -> Iterator[str]:
        """Pieces of the log until the job ends. The loop has its own thread, since a notebook's is running."""
        import asyncio
        import threading

        import aiohttp

        loop, pieces = asyncio.new_event_loop(), self._client.tail_job_logs(job)
        threading.Thread(target=loop.run_forever, daemon=True).start()

        async def following() -> str | None:
            try:
                return await anext(pieces, None)
            except aiohttp.ClientError as error:
                raise ConnectionError(error) from None

        try:
            with self._asking():
                while (piece := asyncio.run_coroutine_threadsafe(following(), loop).result()) is not None:
                    yield piece
        finally:
            loop.call_soon_threadsafe(loop.stop)

    def stop(self, job: str) -> None:
        with self._asking():
            self._client.stop_job(job)


def _dashboard_in(variable: str) -> str:
    """The variable may also name a head's own port, which is no use here; that head's dashboard is then meant."""
    address = os.environ.get(variable, "")
    if "://" in address:
        return address
    return f"http://{address.rpartition(':')[0]}:8265" if ":" in address else DEFAULT_ADDRESS
