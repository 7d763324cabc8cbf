"""The controller's settings for one stretch of a run, up to any phase that needs other ranks."""

from __future__ import annotations

import functools

import ray

from packtrain.checkpoint.state import state_bytes
from packtrain.cluster.agent_connection import Needs
from packtrain.elastic.state import ControllerSettings
from packtrain.layout.choosing import LayoutChoice, LayoutChooser
from packtrain.layout.host_memory import offloaded_activations, offloaded_bytes
from packtrain.layout.memory import BYTES_PER_VALUE
from packtrain.node.host import usable_cores
from packtrain.node.launch import last_iteration
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.layout import Parallel
from packtrain.runs.commits.exactness import kept_micro_sizes, kind_of_device
from packtrain.runs.recorder import Recorder


def replicas_at_first(parallel: Parallel, device: str, embedded: bool) -> tuple[int, int]:
    """Return the fewest and the most replicas. On the embedded cluster, a range of CPUs stops at the real cores."""
    fewest, most = parallel.replicas
    if embedded and device == "cpu":
        most = parallel.most_devices_on(usable_cores()) * most // parallel.device_range[1]
    return fewest, max(fewest, most - most % parallel.expert)


def chooser_for(prepared: PreparedRun, recorder: Recorder, first: int, replicas: tuple[int, int]) -> LayoutChooser:
    """Return the chooser for ranks from iteration `first` on, with a range that a resize may have changed."""
    recipe = prepared.recipe.with_layout_of(first)
    parallel = recipe.parallel
    replica = parallel.replica_size
    size = {"devices": (replicas[0] * replica, replicas[1] * replica)} if parallel.devices else {"data": replicas}
    scorer = prepared.scorer
    return LayoutChooser(
        recipe.model_copy(update={"parallel": parallel.model_copy(update=size)}),
        prepared.config_at(first),
        first,
        last_iteration=last_iteration(prepared.data.iterations, prepared.next_restart(first), prepared.source),
        precision=recorder.steps.precision,
        teacher=scorer.teacher.config if scorer and scorer.teacher and scorer.is_resident else None,
        kept_micro_sizes=kept_micro_sizes(recorder.exactness),
    )


def _host_bytes(prepared: PreparedRun, first: int, device: str, choice: LayoutChoice) -> int:
    """Return the host memory that all ranks together take for what they offload."""
    config = prepared.config
    state = offloaded_bytes(config.parameters) if choice.memory.offload else 0
    if device != "cuda":
        return state
    recipe = prepared.recipe.at(first).model_copy(update={"parallel": choice.parallel, "memory": choice.memory})
    layout = choice.layout
    width = BYTES_PER_VALUE.get(recipe.train.precision, 2)
    of_each_stage = offloaded_activations(recipe, config, layout, choice.micro_size, width)
    return state + int(layout.world_size // layout.pipeline * sum(of_each_stage))


def controller_settings(prepared: PreparedRun, recorder: Recorder, needs: Needs) -> ControllerSettings:
    first = recorder.checkpoints.iteration + 1
    recipe = prepared.recipe.at(first)
    parallel = recipe.parallel
    hang_timeout = recipe.train.hang_timeout
    return ControllerSettings(
        group_size=parallel.tensor,
        stages=parallel.context * parallel.pipeline,
        fewest_replicas=parallel.replicas[0],
        iterations=last_iteration(prepared.data.iterations, prepared.next_restart(first), prepared.source),
        state_bytes=state_bytes(prepared.config.parameters),
        driver_node=ray.get_runtime_context().get_node_id(),
        global_size=prepared.recipe.largest_batch,
        chooser_for=functools.cache(functools.partial(chooser_for, prepared, recorder, first)),
        device=needs.device,
        chooses_its_layout=parallel.devices is not None,
        keeps_to_one_kind=recipe.train.exact,
        earlier_kind=kind_of_device(recorder.exactness),
        checkpoint_interval=recipe.checkpoint.interval,
        hang_timeout=None if isinstance(hang_timeout, str) else hang_timeout,
        storage_timeout=recipe.checkpoint.storage_timeout,
        autoscaled=needs.autoscaled,
        first_node=needs.token,
        step=parallel.expert,
        context=parallel.context,
        host_bytes=functools.lru_cache(16)(functools.partial(_host_bytes, prepared, first, needs.device)),
    )
