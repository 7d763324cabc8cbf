"""Ray Train, steered by the driver's orders. With `ray_internals`, the only user of Ray's private API.

Ray Train places the workers, watches them and replaces them. Left to itself it would resize without warning and
count a dead node for a minute, so its scaling policy is replaced by one that follows the driver's placement.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import tempfile
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import ray
import ray.train
from ray.exceptions import OutOfMemoryError, RayActorError, RayError
from ray.train.v2._internal import constants
from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError, WorkerGroupStartupTimeoutError
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2._internal.execution.failure_handling import FailureDecision, FailurePolicy
from ray.train.v2._internal.execution.scaling_policy import NoopDecision, ResizeDecision, ScalingPolicy
from ray.train.v2._internal.execution.worker_group import WorkerGroup
from ray.train.v2._internal.execution.worker_group.worker import RayTrainWorker
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table, remove_placement_group

from packtrain.cluster.group import host_group
from packtrain.cluster.helper_actors import helper_actor
from packtrain.cluster.orders import PLACEMENT_VARIABLE, Orders
from packtrain.cluster.ray_internals import actor_bundle_index, draining_nodes, session_folder
from packtrain.elastic.groups import NO_ROOM
from packtrain.layout.ranks import Layout
from packtrain.node.messages import Failure, FailureKind
from packtrain.recipe.sections import Parallel

_MEMORY_KILL = re.compile(r"running low on memory|OutOfMemoryError")
_SETTINGS = {
    constants.HEALTH_CHECK_INTERVAL_S_ENV_VAR: "0.05",  # the policy's wait for orders paces the controller instead
    constants.WORKER_GROUP_START_TIMEOUT_S_ENV_VAR: "10",  # the nodes are known to have room
    constants.ENABLE_PREEMPTION_WATCHER_ENV_VAR: "0",  # the driver watches for drains
}


def memory_kill(error: BaseException | None, node: str | None = None) -> Failure | None:
    """Return the fault if Ray's memory monitor caused this error. Ray wraps its verdict in various errors, as text."""
    if not isinstance(error, OutOfMemoryError) and not _MEMORY_KILL.search(str(error)):
        return None
    return Failure(
        FailureKind.HOST_MEMORY, None, "Ray killed the run's actors, since their node ran short of memory", node=node
    )


class _Closing(Exception):
    pass


class _Steering(ScalingPolicy, FailurePolicy, WorkerGroupCallback):
    """Makes Ray Train's scaling and failure decisions from the driver's orders. It runs in Ray Train's controller."""

    def __init__(self, scaling: Any, aggregator: Any, autoscale: bool) -> None:
        super().__init__(scaling)
        self._aggregator = aggregator
        self._autoscale = autoscale
        self._orders = Orders()
        self._epoch = 0
        self._nodes = list[str]()
        self._cause: Failure | None = None

    def _get_num_workers_for_resource_request(self) -> int:
        return self._orders.most_groups or self.scaling_config.max_workers

    def after_controller_start(self, train_run_context: Any) -> None:
        self._context = train_run_context
        if self._autoscale:
            super().after_controller_start(train_run_context)

    def _next_placement(self) -> Any:
        with contextlib.suppress(RayError):  # the aggregator may be restarting
            if self._cause:
                self._aggregator.lose.remote(self._epoch, self._cause)
            if not self._orders.closing:
                call = self._aggregator.orders_after.remote(self._orders.version, 1)
                self._orders = ray.get(call, timeout=5) or self._orders
        placement = self._orders.placement
        if self._orders.closing or placement is None or placement.epoch == self._epoch:
            if self._autoscale:
                self._maybe_send_resource_request()
            return NoopDecision()
        self._epoch = placement.epoch
        self._cause = None
        selectors = [{"ray.io/node-id": node} for node in placement.nodes]
        self._context.scaling_config._label_selector_per_worker = lambda _: selectors
        return ResizeDecision(len(selectors), self.scaling_config._resources_per_worker_not_none)

    def make_decision_for_running_worker_group(self, worker_group_state: Any, worker_group_status: Any) -> Any:
        return self._next_placement()

    def make_decision_for_non_running_worker_group(self) -> Any:
        if self._orders.closing:
            raise _Closing
        return self._next_placement()

    def make_decision(self, training_failed_error: Any) -> Any:
        """Tell Ray Train to come back from every loss of workers, since it is the driver that counts retries."""
        failures = getattr(training_failed_error, "worker_failures", None)
        if self._orders.closing:
            return FailureDecision.RAISE
        if failures:
            index, error = min(failures.items())
            died = hasattr(error, "health_check_failure")
            text = f"rank group {index} " + ("lost its actor" if died else f"failed: {error}")
            killed = memory_kill(getattr(error, "health_check_failure", None), self._nodes[index])
            self._cause = killed or Failure(FailureKind.GROUP, None, text, node=self._nodes[index])
            return FailureDecision.RETRY
        cause = training_failed_error.controller_failure
        timed_out = isinstance(cause, WorkerGroupStartupTimeoutError)
        text = NO_ROOM if timed_out else f"the workers did not start: {str(cause).splitlines()[0]}"
        self._cause = memory_kill(cause) or Failure(FailureKind.GROUP, None, text)
        starting = type(cause).__name__.startswith("WorkerGroupStartup") or isinstance(cause, RayError)
        return FailureDecision.RETRY if starting else FailureDecision.RAISE

    def after_worker_group_start(self, worker_group: Any) -> None:
        self._nodes = [worker.metadata.node_id for worker in worker_group.get_workers()]
        worker_group.execute(_introduce, self._epoch)


def _introduce(epoch: int) -> None:
    os.environ[PLACEMENT_VARIABLE] = f"{epoch} {actor_bundle_index()}"


def _named_worker(run: str, largest: Layout) -> type:
    class RankGroup(RayTrainWorker):
        __qualname__ = "RankGroup"  # the dashboard's name for the class

        def __repr__(self) -> str:
            """Name the group for the dashboard. Ray asks for this once, when the actor is made."""
            first, *others = largest.ranks_of_group(actor_bundle_index())
            place = largest.place_of(first)
            ranks = f"{first}-{others[-1]}" if others else first
            return f"RankGroup(run={run}, replica={place['data'].rank}, stage={place['pipeline'].rank}, ranks={ranks})"

    return RankGroup


class _WorkerGroup(WorkerGroup):
    def _create_workers(self, *arguments: Any, **options: Any) -> Any:
        """Give up if a node begins to drain meanwhile: Ray starts no actor there, and Ray Train would wait for ever."""
        self._worker_cls = _named_worker(*self._train_run_context.train_loop_config["names"])
        nodes = {selector["ray.io/node-id"] for selector in self._worker_group_context.label_selector}
        creating = ThreadPoolExecutor(1).submit(super()._create_workers, *arguments, **options)
        while not wait([creating], timeout=1).done:
            if nodes & draining_nodes():
                raise WorkerGroupStartupFailedError("a node began to drain")
        return creating.result()


class _NoBarrier:
    """Stands in for the actor behind `ray.train.report`.

    No group calls that, and its actor would cost seconds of imports for each placement.
    """

    @classmethod
    def install(cls) -> None:
        from ray.train.v2._internal.execution.worker_group import state, worker_group

        worker_group.SynchronizationActor = cls()
        state._shutdown_sync_actor = lambda _: None

    def options(self, *_: Any, **__: Any) -> _NoBarrier:
        return self

    remote = options


def _kill_workers_at_once() -> None:
    """Have Ray Train kill its workers at once, since they hold no state.

    It would otherwise give them 5 seconds to shut down, and wait that long for a lost node.
    """
    from ray.train.v2._internal.execution.worker_group import state

    state._shutdown_workers = functools.partial(state._shutdown_workers, patience_s=0)


def _name_placement_groups(prefix: str) -> None:
    """Have Ray Train name its placement groups.

    A placement group outlives a controller that is killed, and only its name then tells whose it was.
    """
    from ray.train.v2._internal.execution.worker_group import worker_group

    def named(**options: Any) -> PlacementGroup:
        return placement_group(name=f"{prefix}-{uuid.uuid4().hex}", **options)

    worker_group.placement_group = named


def _remove_placement_groups(prefix: str) -> None:
    for id_, group in placement_group_table().items():
        if group["name"].startswith(prefix) and group["state"] != "REMOVED":
            remove_placement_group(PlacementGroup(ray.PlacementGroupID.from_hex(id_)))


class _Trainer(DataParallelTrainer):
    steering: _Steering

    def _create_default_callbacks(self) -> list[Any]:
        """Use no callbacks. Each would start an actor, with seconds of imports, for features that ranks do not use.

        Those are Ray Train's datasets and backends.
        """
        return []

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        from ray.train.v2._internal.execution.controller import TrainController

        run = (self.train_loop_config or {})["names"][0]
        name = self.run_config.name
        variables = constants.get_env_vars_to_propagate() | _SETTINGS
        variables["RAY_WARN_BLOCKING_GET_INSIDE_ASYNC"] = "0"

        class Controller(TrainController):
            __qualname__ = "Controller"
            worker_group_cls = _WorkerGroup

            def __init__(self, steering: _Steering, **rest: Any) -> None:
                os.environ.update(variables)
                _NoBarrier.install()
                _kill_workers_at_once()
                _name_placement_groups(name)
                super().__init__(**rest | {"scaling_policy": steering, "failure_policy": steering})
                self._worker_group_callbacks_to_propagate.append(steering)

            def __repr__(self) -> str:
                return f"Controller(run={run})"

        self.controller = helper_actor(Controller).remote(self.steering, **arguments)
        ray.get(self.controller.run.remote())
        return ray.get(self.controller.get_result.remote())


class Workers:
    """Runs Ray Train's `fit` in a thread, until the orders say `closing`."""

    def __init__(
        self, aggregator: Any, run: str, resources: dict[str, int], parallel: Parallel, most: int, autoscale: bool
    ) -> None:
        self.error: Exception | None = None
        self._scratch = tempfile.TemporaryDirectory(prefix="packtrain-", dir=session_folder())  # it stays empty
        scaling = ray.train.ScalingConfig(num_workers=most, resources_per_worker=resources, use_gpu="GPU" in resources)
        self._trainer = _Trainer(
            host_group,
            train_loop_config={"aggregator": aggregator, "names": (run, Layout.of_groups(parallel, most))},
            scaling_config=scaling,
            run_config=ray.train.RunConfig(name=f"packtrain-{uuid.uuid4().hex[:8]}", storage_path=self._scratch.name),
        )
        self._trainer.steering = _Steering(scaling, aggregator, autoscale)
        self._thread = threading.Thread(target=self._fit, daemon=True)
        self._thread.start()

    def _fit(self) -> None:
        try:
            self._trainer.fit()
        except Exception as error:
            self.error = error

    @property
    def loss(self) -> Failure | None:
        """The fault, if `error` is only the death of Ray Train's controller, which a new one can follow."""
        if self.error is None or not isinstance(self.error, RayActorError | OutOfMemoryError):
            return None
        return memory_kill(self.error) or Failure(FailureKind.GROUP, None, "Ray Train's controller died")

    def close(self, patience: float) -> None:
        self._thread.join(patience)
        if hasattr(self._trainer, "controller"):
            ray.kill(self._trainer.controller)  # also when it is done: left to exit by itself, it can hang for ever
            self._thread.join(5)
        if self.loss:
            _remove_placement_groups(self._trainer.run_config.name)
        self._scratch.cleanup()
