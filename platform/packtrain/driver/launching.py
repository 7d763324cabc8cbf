"""What a run asks of every node, and what each rank is told when it starts."""

from __future__ import annotations

import functools
import uuid
from collections import Counter
from typing import Any

import ray

from packtrain.cluster.agent import Bundle
from packtrain.cluster.agent_connection import Needs, ReadyNode
from packtrain.cluster.autoscaling import Autoscaler, find_autoscaler
from packtrain.cluster.fleet import Fleet
from packtrain.cluster.orders import Start
from packtrain.data.cache.files import key_of
from packtrain.elastic.actions import StartRanks
from packtrain.elastic.state import OUTAGE_SECONDS
from packtrain.errors import InputError
from packtrain.layout.assessing import memory_of_a_rank
from packtrain.layout.devices import choose_precision, cpu_share, oldest_capability, unfit_reason
from packtrain.layout.host_memory import host_memory
from packtrain.layout.memory import BYTES_PER_VALUE, rank_memory
from packtrain.layout.ranks import Layout
from packtrain.node.host import interface_variables, stated_threads
from packtrain.node.launch import Generation, LayoutPlan, RankSpec
from packtrain.preparation.launch_plans import LaunchPlanner, memory_warnings
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.recipe.inputs import INITIAL_ADAPTER, INITIAL_WEIGHTS
from packtrain.recipe.layout import Parallel
from packtrain.recipe.recipe import Recipe
from packtrain.runs.commits.exactness import kept_micro_sizes
from packtrain.runs.recorder import Recorder
from packtrain.runs.rescue.files import RescueFolder
from packtrain_models.files.hf_folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, INDEX, weight_files


def choose_device(stated: str, nodes: list[dict[str, float]], autoscaler: Autoscaler | None) -> str:
    """Resolve `train.device` to cuda or cpu. `nodes` holds each living node's resources."""
    if stated != "auto":
        return stated
    if any(node.get("GPU") for node in nodes) or (autoscaler and autoscaler.adds_gpus):
        return "cuda"
    if autoscaler and autoscaler.adds_gpus is None:
        raise InputError(
            "train.device is auto and no GPU node is up, but the cluster has an autoscaler that may add some, and its "
            "configuration does not tell. Set train.device=cuda to ask for GPUs and wait, or train.device=cpu"
        )
    return "cpu"


def device_of(recipe: Recipe, embedded: bool) -> str:
    """Return whether the recipe runs on cuda or cpu on the cluster as it is now."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    is_open = recipe.train.device == "auto" and not embedded
    return choose_device(
        recipe.train.device, nodes, find_autoscaler(ray.get_runtime_context().gcs_address) if is_open else None
    )


def needs_of(prepared: PreparedRun, recorder: Recorder, token: str, embedded: bool) -> Needs:
    recipe = prepared.recipe
    first = recorder.checkpoints.iteration + 1
    folder = recorder.folder.location
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    autoscaler = None if embedded else find_autoscaler(ray.get_runtime_context().gcs_address)
    device = choose_device(prepared.recipe.train.device, nodes, autoscaler)
    unit = "GPU" if device == "cuda" else "CPU"
    largest = int(max(node.get(unit, 0) for node in nodes))
    for start in (first, *(each for each in recipe.restarts if first < each <= prepared.data.iterations)):
        if problem := _too_large(recipe.at(start).parallel, largest, unit, embedded, autoscaler is not None):
            raise InputError(f"in the phase from iteration {start}, {problem}" if start > first else problem)

    recorder.generations.lacks_scores = True
    return Needs(
        folder.name,
        folder,
        token,
        device,
        {unit: recipe.at(first).parallel.tensor},
        prepared.data,
        functools.partial(_wanted_inputs, prepared, recorder),
        functools.partial(bundle_of, prepared),
        RescueFolder(folder, uuid.uuid4().hex[:8]),
        recipe.checkpoint.storage_timeout,
        recipe.at(first).parallel.accelerators,
        autoscaler is not None,
        lambda: recorder.writer.stalled_for > OUTAGE_SECONDS,
    )


def _too_large(parallel: Parallel, largest: int, unit: str, embedded: bool, may_grow: bool) -> str | None:
    """Return why the layout cannot fit on the cluster, or None. `largest` counts the `unit`s of the largest node."""
    ranks = parallel.device_range[0]
    if embedded and ranks > largest:
        keys = "parallel.tensor, parallel.context, parallel.pipeline or parallel.data"
        return (
            f"the layout needs at least {ranks} GPUs but this machine has {largest} that torch can use; lower "
            f"{'parallel.devices' if parallel.devices else keys}, set RAY_ADDRESS, or set train.device=cpu"
        )
    if 0 < largest < parallel.tensor and not may_grow:
        return (
            f"parallel.tensor is {parallel.tensor} but the largest node has {largest} {unit}s; "
            f"use {largest}, or add a larger node"
        )
    return None


def _wanted_inputs(prepared: PreparedRun, recorder: Recorder) -> list[str]:
    """Return the recipe keys of the models and adapters that ranks would read if they started now."""
    keys = []
    if prepared.weights_digest and (prepared.needs_its_initial_weights or not recorder.checkpoints.state):
        keys.append(INITIAL_WEIGHTS)
    if prepared.adapter:
        keys.append(INITIAL_ADAPTER)
    if (scorer := prepared.scorer) and (scorer.is_resident or recorder.generations.lacks_scores):
        keys += scorer.input_digests
    return keys


def bundle_of(prepared: PreparedRun, key: str) -> Bundle:
    """Return the files of the input with this recipe key, under a name that follows from their content."""
    folder = prepared.input_folder(key)
    digest = prepared.identity[key]
    if key == INITIAL_ADAPTER:
        name, files = digest, [ADAPTER_WEIGHTS, ADAPTER_CONFIG]
    else:
        name, files = key_of(digest), [*weight_files(folder), *([INDEX] if (folder / INDEX).exists() else [])]
    return Bundle(f"weights/{name}", folder, {file: (folder / file).stat().st_size for file in files})


class Launcher:
    def __init__(self, prepared: PreparedRun, recorder: Recorder, needs: Needs, embedded: bool) -> None:
        self._prepared = prepared
        self._recorder = recorder
        self.fleet = Fleet(needs, embedded, self._unfit)
        # `auto` is resolved once, for all generations.
        self._precision: str = recorder.steps.precision or prepared.recipe.train.precision
        self._first_iteration = recorder.checkpoints.iteration + 1
        recipe = prepared.recipe.at(self._first_iteration)
        self._chooses = recipe.parallel.devices is not None
        self._group_size = recipe.parallel.tensor
        most = min(recipe.parallel.replicas[1], recipe.most_useful_replicas)
        leanest = Layout.of(recipe.parallel, most)
        width = BYTES_PER_VALUE["bf16" if self._precision == "auto" else self._precision]
        self._least_bytes = 0  # only a GPU can be too small for a node to be used
        if needs.device != "cpu" and not self._chooses:
            self._least_bytes = rank_memory(recipe, prepared.config, leanest, 1, "cuda", width, capability=None).total

    def _unfit(self, facts: dict[str, Any]) -> str | None:
        return unfit_reason(facts, self.fleet.needs.device, self._precision, self._least_bytes)

    def prepare(self, order: StartRanks) -> Start:
        """Return all that the rank groups need to start a generation, and take the run's records back to its state."""
        fleet = self.fleet
        recorder = self._recorder
        choice = order.shape.choice
        ranks = Counter(group.node for group in order.groups for _ in range(self._group_size))
        nodes = {node: ready for node in ranks if (ready := fleet.agents[node].last_ready)}
        described = [each.facts for each in nodes.values()]
        self._precision = choose_precision(self._precision, fleet.needs.device, described)
        memory = min(
            min((gpu["memory"] for gpu in ready.facts["gpus"]), default=fleet.agents[node].free_memory // ranks[node])
            for node, ready in nodes.items()
        )
        device = fleet.needs.device
        planner = LaunchPlanner(self._prepared, device, self._precision, self._first_iteration, choice)
        capability = oldest_capability(device, described)
        if self._chooses and device == "cpu":
            memory = memory_of_a_rank(choice.layout, order.shape.devices)
        plan = planner.plan(choice.layout, memory, len(nodes), capability, kept_micro_sizes(recorder.exactness))
        generation = Generation(
            number=order.generation,
            attempt=f"{fleet.attempt}-{recorder.generations.count + 1}",
            restore=order.snapshot.state if order.snapshot else recorder.checkpoints.state,
            last_checkpoint=recorder.checkpoints.iteration,
            inherits=recorder.checkpoints.is_inherited,
            snapshots=order.take_snapshots,
            spare_buffer=order.spare_buffer,
        )
        launch = planner.launch(plan, generation)
        specs = self._rank_specs(order, self._group_size, nodes)
        facts = {
            spec.node: nodes[spec.node].facts
            | {"ranks": ranks[spec.node], "threads": spec.threads, "stated_threads": stated_threads()}
            for spec in specs
        }
        recorder.begin_generation(launch, facts)
        if self._chooses or choice.micro_sizes:
            recorder.generations.chosen(choice)
        for warning in memory_warnings(plan, generation.first_iteration, memory, self._prepared.scorer):
            recorder.events.add_once("memory_short", warning, available_bytes=memory)
        if device == "cuda":
            self._warn_of_host_memory(plan, ranks)
        servers = {node: each.server for node, each in nodes.items()}
        return Start(launch, specs, servers, dict(order.holders), order.keep_processes)

    def _warn_of_host_memory(self, plan: LayoutPlan, ranks: Counter[str]) -> None:
        keys = [f"memory.{key}" for key in ("offload", "offload_activations") if getattr(plan.run.recipe.memory, key)]
        width = BYTES_PER_VALUE[plan.run.precision]
        for node, count in ranks.items() if keys else ():
            needed = max(
                host_memory(plan.run.recipe.at(start), plan.run.config, plan.layout, count, micro, width).required
                for start, micro in plan.micro_sizes.items()
            )
            agent = self.fleet.agents[node]
            if needed > agent.free_memory:
                warning = (
                    f"warning: {' with '.join(keys)} needs about {needed / 2**30:,.0f} GiB of host memory on node "
                    f"{agent.name}, which has {agent.free_memory / 2**30:,.0f} free; `packtrain plan` lists the "
                    "layouts that fit"
                )
                self._recorder.events.add_once("memory_short", warning, available_bytes=agent.free_memory)
                return

    def _rank_specs(self, order: StartRanks, group_size: int, nodes: dict[str, ReadyNode]) -> tuple[RankSpec, ...]:
        specs: list[RankSpec] = []
        held: dict[str, dict[str, str]] = {node: {} for node in nodes}
        for part, holders in order.snapshot.parts if order.snapshot else ():
            for holder in nodes.keys() & holders:
                held[holder][part.key] = self.fleet.snapshot_paths[holder][part.key]
        for group in order.groups:
            node = nodes[group.node]
            neighbours = [other for other in order.groups if other.node == group.node]
            granted = self.fleet.nodes[group.node]["Resources"].get("CPU", 1)
            threads, flops = cpu_share(node.facts, granted, len(neighbours) * group_size, stated_threads())
            forking = self.fleet.forking_node(group.node, node)
            environment = {"CUDA_VISIBLE_DEVICES": ",".join(forking.visible_gpus)} | interface_variables(
                group.interface
            )
            for index in range(group_size):
                spec = RankSpec(
                    rank=len(specs),
                    store=order.groups[0].store,
                    tokens_root=node.tokens_root,
                    inputs=node.inputs,
                    node=group.node,
                    device_index=forking.index_of(group.gpus[index]) if group.gpus else 0,
                    threads=threads,
                    core_flops=flops,
                    environment=environment,
                    local_snapshots=held[group.node],
                )
                specs.append(spec)
        return tuple(specs)
