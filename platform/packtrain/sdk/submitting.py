"""Training as a Ray job, which goes on after this process has ended."""

from __future__ import annotations

import os
import re
import tempfile
import warnings
from pathlib import Path

from packtrain.errors import InputError
from packtrain.jobs import JOB_RESTARTS, checks, shipping
from packtrain.jobs.service import JobService
from packtrain.recipe.recipe import Recipe
from packtrain.sdk.job_run import JobRun
from packtrain.sdk.run import Run
from packtrain.storage.location import Location
from packtrain.text.credentials import WEBHOOK_VARIABLE


def submit(
    recipe: Recipe | str | os.PathLike[str],
    address: str | None = None,
    *,
    accept_changes: bool = False,
    restarts: int = JOB_RESTARTS,
) -> Run:
    """Start or continue the run as a Ray job, and return without waiting for it.

    `address` is the dashboard's; by default that of RAY_API_SERVER_ADDRESS or RAY_ADDRESS, else this machine's.
    The job brings this Packtrain's code and up to 100 MiB of the recipe's local files. No credential goes with it.
    What can be checked on this machine is checked first, and a warning names each thing that could not be.
    The job starts a driver that was killed again, up to `restarts` times.
    """
    if type(restarts) is not int or restarts < 0:
        raise InputError(f"restarts is {restarts!r}; make it a whole number, or 0 for no restarts")
    recipe = recipe.anchored() if isinstance(recipe, Recipe) else Recipe.load(recipe)
    location = Location.of(recipe.run.dir or "")
    recipe = checks.with_the_runs_defaults(recipe)
    findings = checks.check_locally(recipe, accept_changes)
    with tempfile.TemporaryDirectory(prefix="packtrain-") as folder:
        shipping.pack(recipe, Path(folder))
        service = JobService(address)
        earlier = [job for job in service.jobs() if job.is_for(location)]
        checks.refuse_a_live_run(location, earlier)
        for text in findings.unchecked(has_run_before=bool(earlier)):
            warnings.warn(f"not checked before the job was sent: {text}", stacklevel=2)
        if os.environ.get(WEBHOOK_VARIABLE):
            warnings.warn(
                f"{WEBHOOK_VARIABLE} is a secret and does not go with the job; set it on the head", stacklevel=2
            )
        arguments = [
            "train",
            shipping.RECIPE,
            *shipping.typed_overrides(recipe),
            *(["--accept-changes"] if accept_changes else []),
            f"--restarts={restarts}",
        ]
        job = service.submit(Path(folder), arguments, str(location))
    return JobRun(location, service, service.describe(job))


def attach(job: str, address: str | None = None) -> Run:
    """The run of a Ray job, live or ended, by the job's id. A `run.dir` stands for its newest job from `submit`.

    `address` is as for `submit`. This machine need not be able to read the run's folder.
    """
    service = JobService(address)
    jobs = service.jobs()
    found = next((each for each in jobs if job == each.id or each.is_for(Location.of(job))), None)
    if found is None:
        known = ", ".join([each.id for each in jobs if each.run_dir][:5]) or "none"
        raise InputError(f"the cluster at {service.address} has no job {job}; the newest from `submit` are: {known}")
    if run_dir := found.run_dir or next(iter(re.findall(r"(?m)^run: (.+)$", service.log(found.id))), None):
        return JobRun(Location.of(run_dir), service, found)
    raise InputError(f"{found.id} has not begun to train a run; `ray job logs {found.id}` shows what it does")
