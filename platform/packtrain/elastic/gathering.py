"""The controller's decisions up to the start of the ranks: WAITING_FOR_NODES, PLACING_GROUPS and FINDING_STATE."""

from __future__ import annotations

from collections.abc import Set

from packtrain.elastic import actions
from packtrain.elastic.copies import WITH_A_SPARE_BUFFER, all_fit, snapshots_fit
from packtrain.elastic.ending import end_run, save_snapshot_if_newer
from packtrain.elastic.groups import unanswering_group
from packtrain.elastic.holding import (
    START_SECONDS,
    end_groups,
    groups_for,
    hold_groups,
    is_warm,
    overdue_groups,
    pause_after_a_race,
)
from packtrain.elastic.judging import count_fault
from packtrain.elastic.nodes import choose_the_partners, readmit_nodes, report_missing_partners
from packtrain.elastic.placement import Agent
from packtrain.elastic.shapes import RunShape
from packtrain.elastic.state import ControllerState, Lifecycle
from packtrain.elastic.transition import Aim, Transition
from packtrain.errors import InputError
from packtrain.node.messages import Failure, FailureKind

REMINDER_SECONDS = 60.0
KEEP_SECONDS = 300.0  # for which a run that has too few devices keeps its processes, since a lost node may be replaced


def gather_groups(step: Transition) -> None:
    """Get a rank group for each place of the best shape that the nodes allow, or wait for more nodes."""
    state = step.state
    if state.is_complete or state.stop_reason:
        return end_run(step)
    if state.now < state.paused_until:
        return
    end_groups(step, state.lost_groups.keys() - state.placement)
    if not (nodes := _next_aim(step).nodes):
        readmit_nodes(step)
        nodes = _next_aim(step).nodes
    if not nodes:
        return _wait_for_nodes(step)
    if state.lifecycle != Lifecycle.PLACING_GROUPS:
        step.enter(Lifecycle.PLACING_GROUPS)
    state.short_since = None
    # The groups that this shape leaves out stay for now, since they may be warming up for a later join.
    spared = [number for number in groups_for(state, step.room(only_ready=False)) if number]
    state.placement = hold_groups(step, nodes, spared)
    state.placed_nodes = nodes
    overdue = overdue_groups(state, state.groups_not_idle)
    if failure := state.group_loss:
        if failure.kind != FailureKind.HOST_MEMORY and any(state.nodes[name].agent == Agent.NONE for name in nodes):
            failure = Failure(FailureKind.NODE, None, failure.cause)
        _give_up_on(step, state.lost_groups.keys(), failure)
    elif overdue:
        _give_up_on(step, set(overdue), unanswering_group(overdue[0], state.group_nodes[overdue[0]], START_SECONDS))
    elif _can_start(state):
        step.enter(Lifecycle.FINDING_STATE, actions.ListSnapshots())
    elif state.now - state.since > REMINDER_SECONDS:
        ready = {name for name in nodes if state.nodes[name].agent == Agent.READY}
        text = (
            f"still starting: {len(state.groups)} of {len(nodes)} rank groups are up, and "
            f"{len(ready)} of {len(set(nodes))} nodes are ready"
        )
        step.enter(Lifecycle.PLACING_GROUPS, actions.RecordSlowStart(text))


def _next_aim(step: Transition) -> Aim:
    """Return where the next ranks should run.

    After the first start, the run goes on at once if it can, and the nodes that are still warming up join later.
    """
    state = step.state
    if not state.generation:
        return step.aim(only_ready=False)
    in_use = {*state.placement, *state.used_groups}
    warm = {node for number, node in state.group_nodes.items() if number in in_use or is_warm(state, number)}
    warm.update(state.node_names)
    if not warm.issuperset(state.group_nodes.values()):
        aim = step.aim(only_ready=True, without=state.nodes.keys() - warm)
        if aim.nodes:
            return aim
    aim = step.aim(only_ready=True)
    return aim if aim.nodes else step.aim(only_ready=False)


def _give_up_on(step: Transition, groups: Set[int], failure: Failure) -> None:
    end_groups(step, groups)
    count_fault(step, failure, [failure])
    if step.state.error:
        end_run(step)


def _wait_for_nodes(step: Transition) -> None:
    """Say what the run needs. Give its devices back, unless they have processes and no other run could want them."""
    state = step.state
    settings = state.settings
    room = step.room(only_ready=False)
    devices = step.devices_of(room) if len(room) >= state.fewest_groups else None
    if state.short_since is None:
        state.short_since = state.now
    kept = set[int]()
    if any(node.free_room < node.room for node in state.nodes.values()):  # two runs must not each hold too few
        if state.group_nodes.keys() - state.used_groups:
            state.paused_until = state.now + pause_after_a_race(state)
    elif state.now - state.short_since < KEEP_SECONDS:
        usable = step.capacities()
        kept = {number for number in state.used_groups if state.group_nodes.get(number) in usable}
    end_groups(step, state.group_nodes.keys() - kept.difference(state.lost_groups))
    state.placement = state.placed_nodes = ()
    state.paused_at = None
    has_all_it_can_get = (
        len(room) == state.most_groups and all(state.nodes[name].facts for name in room) and not settings.autoscaled
    )
    is_hopeless = devices and has_all_it_can_get and not state.generation
    if is_hopeless or state.lifecycle != Lifecycle.WAITING_FOR_NODES or state.now - state.since > REMINDER_SECONDS:
        reason = state.chooser.why_none(devices, state.lessons) if devices else None
        if is_hopeless:
            state.error = InputError(f"{reason}; `packtrain plan` says what would fit")
            return end_run(step)
        waiting = actions.RecordWaiting(len(room) // settings.stages, state.replicas[0], reason)
        step.enter(Lifecycle.WAITING_FOR_NODES, waiting)
        save_snapshot_if_newer(step)  # the wait may be long


def _can_start(state: ControllerState) -> bool:
    nodes = (state.nodes.get(name) for name in state.placed_nodes)
    return not state.groups_not_idle and all(node and node.agent == Agent.READY for node in nodes)


def start_ranks_if_possible(step: Transition, answered: Set[str]) -> None:
    """Start the ranks from the state that was just found, unless the nodes have changed since they were placed."""
    state = step.state
    nodes, shape = _next_aim(step)
    if not state.snapshot and not state.can_read_checkpoint:
        step.enter(Lifecycle.WAITING_FOR_STORAGE)
    elif shape and nodes == state.placed_nodes and _can_start(state) and answered >= set(nodes):
        _start_ranks(step, shape)
    else:
        step.enter(Lifecycle.PLACING_GROUPS)


def _start_ranks(step: Transition, shape: RunShape) -> None:
    state = step.state
    snapshot = state.snapshot
    keeps_processes = not state.wants_new_processes
    _begin_a_generation(state, shape)
    start = actions.StartRanks(
        generation=state.generation,
        shape=shape,
        groups=state.groups,
        snapshot=snapshot,
        holders=snapshot.holders(state.draining) if snapshot else {},
        partners=state.partners,
        take_snapshots=state.takes_snapshots,
        spare_buffer=state.has_spare_buffers,
        keep_processes=keeps_processes,
    )
    free = actions.FreeSnapshots(state.generation, spared=snapshot.generation if snapshot else None)
    step.enter(Lifecycle.STARTING_RANKS, free, start)
    report_missing_partners(step)


def _begin_a_generation(state: ControllerState, shape: RunShape) -> None:
    settings = state.settings
    snapshot = state.snapshot
    state.generation += 1
    state.shape = shape
    state.device_kind = state.nodes[shape.nodes[0]].kind
    state.node_names = {name: state.nodes[name].name for name in shape.nodes}
    host_bytes = settings.host_bytes(shape.choice)
    state.takes_snapshots = snapshots_fit(settings.state_bytes, shape.nodes, state.nodes, host_bytes)
    state.has_spare_buffers = False
    state.partners = choose_the_partners(state, before={})
    # Spare buffers keep the snapshots going during a checkpoint, but are worth less than a further copy.
    with_spares = settings.state_bytes * WITH_A_SPARE_BUFFER
    has_its_copies = state.partners.keys() == state.node_names.keys() or len(state.nodes) == 1
    state.has_spare_buffers = has_its_copies and all_fit(
        with_spares, shape.nodes, state.partners, state.nodes, host_bytes
    )
    state.restored_checkpoint = None if snapshot else state.last_checkpoint or None
    state.has_kept_processes = not state.wants_new_processes and not state.used_groups.isdisjoint(state.placement)
    state.wants_new_processes = False
    state.used_groups = state.used_groups.intersection(state.group_nodes).union(state.placement)
    state.layout_recorded = state.older_state_released = state.has_trained = state.lost_a_group = False
    state.timed_iterations = state.learned_after = 0
    state.typical_seconds = state.failures = ()
    state.stragglers = {}
    state.slow_since = {}
    state.finish = state.waiting_cost = None
    if state.paused_at is None and (snapshot or state.generation == 1):
        state.paused_at = state.now
    restored = snapshot.iteration if snapshot else state.last_checkpoint
    state.clock = state.clock.after_start(
        state.now,
        restored,
        is_a_setback=not snapshot and state.generation > 1 and state.iteration > restored,
        bytes_per_node=settings.state_bytes / len(state.node_names),
        writes_in_the_background=state.takes_snapshots,
    )
