"""Choosing the fast paths that a rank uses, by trying each in a process of its own before the rank touches its GPU.

A faulty kernel can end its process, hang, or leave CUDA unusable for the rest of that process's life. So the trials run
in another child of the node's fork server, which is replaced after each trial that fails in any way.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection

import torch

from packtrain.node.fork_server import Child
from packtrain.node.host import use_environment
from packtrain.node.launch import LayoutPlan, RankSpec, RunSpec
from packtrain.node.link import Link
from packtrain.node.messages import Notice
from packtrain.node.optional_kernels import RECURRENT_EXTRA, is_installed
from packtrain_models import trials
from packtrain_models.devices.alignment import require_alignment
from packtrain_models.devices.cuda.autotuning import choose_without_timing
from packtrain_models.devices.fast_paths import NEWER_FLASH, PLAIN, FastPath, FastPaths
from packtrain_models.devices.sizes import DEVICES

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TRIAL_SECONDS = 600.0  # for one fast path, which may first have to be compiled and tuned
ENTRY = "packtrain.trainer.kernel_trials:try_each"

# True if the path has passed, False if it does not apply here, and otherwise what is wrong with it.
_Verdict = bool | str
# A process that outlives a change of the layout does not repeat its trials, which do not depend on the layout.
_PASSED: list[tuple[object, FastPaths]] = []


def choose_deterministic_kernels(run: RunSpec) -> None:
    """Set this process up for exact mode. The trials need that too, since a kernel may refuse to be deterministic."""
    require_alignment(DEVICES[run.device].matrix_alignment)
    if run.device == "cpu" or run.recipe.memory.offload:
        torch.set_num_threads(1)  # where a CPU kernel is cut between threads changes its rounding
    if run.device == "cuda":
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        choose_without_timing()


def tried_fast_paths(plan: LayoutPlan, spec: RankSpec, link: Link) -> FastPaths:
    """Return the fast paths that have passed for all models on the rank. The log is told of each that has failed."""
    if not DEVICES[plan.run.device].fast_paths(plan.capability, plan.run.precision):
        return PLAIN
    conditions = plan.configs, plan.run.precision, plan.run.recipe.train.exact
    for earlier, fast_paths in _PASSED:
        if earlier == conditions:
            return fast_paths
    useful = {path for config in plan.configs for path in trials.workloads(config)}
    waiting = [path for path in FastPath if path in useful]
    passed = set()
    while waiting:
        for path, verdict in _verdicts_of_one_child(tuple(waiting), plan, spec):
            waiting.remove(path)
            link.steps += 1
            if verdict is True:
                passed.add(path)
            elif verdict:
                link.send(Notice("kernel_refused", f"{path.value} is not used, so training is slower: {verdict}"))
    _PASSED.append((conditions, frozenset(passed)))
    return frozenset(passed)


def _verdicts_of_one_child(
    paths: Sequence[FastPath], plan: LayoutPlan, spec: RankSpec
) -> Iterator[tuple[FastPath, _Verdict]]:
    """Yield each path's verdict, up to and including the first that fails."""
    with contextlib.closing(Child(spec.fork_server, ENTRY, (paths, plan, spec))) as child:
        for path in paths:
            try:
                has_answered = child.link.poll(TRIAL_SECONDS)
                verdict = child.link.recv() if has_answered else f"it did not finish in {TRIAL_SECONDS:.0f} s"
            except (EOFError, ConnectionError):
                verdict = f"the process that tried it {child.ending()}"
            yield path, verdict
            if isinstance(verdict, str):
                return


def try_each(verdicts: Connection, _: list[int], paths: Sequence[FastPath], plan: LayoutPlan, spec: RankSpec) -> None:
    """Try each fast path and send its verdict to the rank. This runs in the child process."""
    use_environment(spec.environment)
    torch.set_num_threads(spec.threads)
    if plan.run.recipe.train.exact:
        choose_deterministic_kernels(plan.run)
    has_newer_flash = False  # a process can have only one of those
    for path in paths:
        try:
            verdict = not (has_newer_flash and path in NEWER_FLASH) and _verdict(path, plan, spec)
        except Exception as error:
            verdict = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        has_newer_flash |= verdict is True and path in NEWER_FLASH
        verdicts.send(verdict)


def _verdict(path: FastPath, plan: LayoutPlan, spec: RankSpec) -> _Verdict:
    """Try one fast path on every workload of the rank's models."""
    device = spec.device_of(plan.run)
    capability = None
    if plan.run.device == "cuda":  # this card's own, where the plan has that of the cluster's oldest
        torch.cuda.set_device(device)
        capability = torch.cuda.get_device_capability(device)[0]
    if path not in DEVICES[plan.run.device].fast_paths(capability, plan.run.precision):
        return False
    if not is_installed(path):  # attention has other fused kernels, but a recurrent layer has none
        return path is FastPath.FLA and f"it is not installed; {RECURRENT_EXTRA}"
    workloads = (workload for config in plan.configs for workload in trials.workloads(config).get(path, ()))
    conditions = torch.device(device), DTYPES[plan.run.precision], plan.run.recipe.train.exact
    problems = (trials.problem_with(path, workload, *conditions) for workload in workloads)
    return next(filter(None, problems), True)
