"""Ray's job service: submitting a recipe, and asking after it."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import shlex
import time
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import requests

import packtrain_models
from packtrain.errors import InputError, RunError
from packtrain.storage.location import Location
from packtrain.text.credentials import redact

DEFAULT_ADDRESS = "http://127.0.0.1:8265"
# Ray would kill a job 3 seconds after `ray job stop`, before it has written its checkpoint.
JOB_VARIABLES = {"RAY_JOB_STOP_WAIT_TIME_S": "600"}
_ENDED = ("SUCCEEDED", "STOPPED", "FAILED")
_START_SECONDS = 300.0  # for a short job, whose runtime environment the head may have to build first
_REQUEST = "packtrain-request"
# Ray's monitor looks at a job once a second, and lists one that was deleted before then again, as failed.
_KEEP_REQUEST_SECONDS = 10.0


@dataclass(frozen=True)
class Job:
    id: str
    status: str
    message: str
    exit_status: int | None
    started: float  # by the head's clock
    ended: float | None
    has_connected: bool  # whether its driver has joined the cluster
    run_dir: str | None  # known for a job that `submit` sent
    environment: dict[str, Any]

    @classmethod
    def of(cls, details: Any) -> Job:
        return cls(
            id=details.submission_id,
            status=details.status.value,
            message=details.message or "",
            exit_status=details.driver_exit_code,
            started=(details.start_time or 0) / 1000,
            ended=details.end_time and details.end_time / 1000,
            has_connected=details.driver_info is not None,
            run_dir=(details.metadata or {}).get("run_dir"),
            environment=details.runtime_env or {},
        )

    def is_for(self, folder: Location) -> bool:
        return self.run_dir is not None and Location.of(self.run_dir).path == folder.path

    @property
    def has_ended(self) -> bool:
        return self.status in _ENDED

    @property
    def stops_cleanly(self) -> bool:
        """Whether `ray job stop` leaves the job the time for a checkpoint."""
        return JOB_VARIABLES.keys() <= self.environment.get("env_vars", {}).keys()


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

    def submit(self, folder: Path, arguments: list[str], run_dir: str) -> str:
        """Run `packtrain` with these arguments in a copy of `folder`, with this very code. Returns the job's id."""
        name = re.sub(r"[^\w.-]+", "-", Location.of(run_dir).name, flags=re.ASCII)[:40]
        environment = {"working_dir": str(folder), "env_vars": dict(JOB_VARIABLES)}
        return self._start(f"packtrain-{name}", ["packtrain", *arguments], environment, {"run_dir": run_dir})

    def _start(self, name: str, module: list[str], environment: dict[str, Any], metadata: dict[str, str]) -> str:
        code = [str(Path(__file__).parents[1]), packtrain_models.__path__[0]]
        with self._asking():
            return self._client.submit_job(
                entrypoint=shlex.join(["python", "-m", *module]),
                submission_id=f"{name}-{uuid.uuid4().hex[:8]}",
                runtime_env=environment | {"py_modules": code},
                metadata=metadata,
            )

    def output_of(self, module: list[str], beside: Job) -> str:
        """Run a module of this very code on the head, with that job's packages and variables."""
        # Ray deletes a job's uploaded files once the job has ended.
        kept = {key: value for key, value in beside.environment.items() if key not in ("working_dir", "py_modules")}
        job = self._start(_REQUEST, module, kept, {})
        deadline = time.monotonic() + _START_SECONDS
        try:
            while not (seen := self.describe(job)).has_ended:
                if seen.status == "PENDING" and time.monotonic() > deadline:
                    raise RunError(f"the head at {self.address} has not started a job for {_START_SECONDS:.0f} s")
                time.sleep(0.2)
            if seen.status != "SUCCEEDED":
                raise RunError(f"a request failed on the head at {self.address}: {seen.message.strip()[-1000:]}")
        except BaseException:
            with contextlib.suppress(RunError), self._asking():
                self._client.stop_job(job)
            raise
        self._delete_requests(ended_before=seen.started - _KEEP_REQUEST_SECONDS)
        return self.log(job)

    def _delete_requests(self, ended_before: float) -> None:
        for job in self.jobs():
            if job.id.startswith(_REQUEST) and job.run_dir is None and job.ended and job.ended < ended_before:
                with contextlib.suppress(RunError), self._asking():  # another client may have been quicker
                    self._client.delete_job(job.id)

    def jobs(self) -> list[Job]:
        """Return the cluster's submitted jobs, the newest first."""
        with self._asking():
            found = [Job.of(details) for details in self._client.list_jobs() if details.submission_id]
        return sorted(found, key=lambda job: -job.started)

    def describe(self, job: str) -> Job:
        with self._asking():
            return Job.of(self._client.get_job_info(job))

    def log(self, job: str) -> str:
        with self._asking():
            return self._client.get_job_logs(job)

    def follow(self, job: str) -> Iterator[str]:
        """Yield pieces of the job's log until it ends. The event loop gets a thread, since a notebook's is running."""
        import asyncio
        import threading

        import aiohttp

        loop = asyncio.new_event_loop()
        pieces = self._client.tail_job_logs(job)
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
    """Return the dashboard's URL from an environment variable.

    The variable may also name a head's own port, which is no use here; that head's dashboard is then meant.
    """
    address = os.environ.get(variable, "")
    if "://" in address:
        return address
    return f"http://{address.rpartition(':')[0]}:8265" if ":" in address else DEFAULT_ADDRESS
