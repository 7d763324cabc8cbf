"""The controller's care of the nodes: which get an agent, hold copies, are refused, or are set aside."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from itertools import chain

from packtrain.elastic import actions
from packtrain.elastic.copies import WITH_A_SPARE_BUFFER, Partners, choose_partners, staying_nodes
from packtrain.elastic.placement import Agent, choose_nodes
from packtrain.elastic.state import ControllerState, Lifecycle
from packtrain.elastic.suspects import MAX_FAULTS, STRAGGLER_SECONDS, WORTH_A_RESIZE, NodeConduct, is_faster_without
from packtrain.elastic.transition import Transition


def tend_agents(step: Transition) -> None:
    """Start the node agents that the run needs, and ask the autoscaler for room.

    An agent goes wherever a rank group could, and to the driver's node, which can hold second copies.
    """
    state = step.state
    most_groups = state.most_groups
    has_unprepared_nodes = any(node.free_room and not node.preparing for node in state.nodes.values())
    wanted = _nodes_to_prepare(step) if has_unprepared_nodes else ()
    for name, node in state.nodes.items():
        if node.refusal and not state.generation and not _has_room_for_the_run(step):  # a mistake in the set-up
            state.error = node.refusal
            return step.enter(Lifecycle.ENDED, actions.End(node.refusal))
        if node.refusal and name not in state.refusals_recorded:
            state.refusals_recorded |= {name}
            step.actions.append(actions.RecordRefusal(name, str(node.refusal)))
        elif name in wanted and not node.preparing:
            step.actions.append(actions.StartAgent(name, prepare=True))
        elif name == state.settings.driver_node and node.agent == Agent.NONE and not node.refusal:
            step.actions.append(actions.StartAgent(name, prepare=False))
    # The autoscaler counts a node that was set aside as room for the run, so its share is asked for again.
    suspects = (name for name, conduct in state.conduct.items() if conduct.is_suspect(state.now))
    extra = min(most_groups, sum(state.nodes[name].room for name in suspects if name in state.nodes))
    if state.requested_groups != most_groups + extra:
        state.requested_groups = most_groups + extra
        step.actions.append(actions.RequestGroups(state.requested_groups))


def _nodes_to_prepare(step: Transition) -> set[str]:
    state = step.state
    everywhere = step.capacities()
    trusted = {name: groups for name, groups in everywhere.items() if state.nodes[name].is_trusted}
    # Single groups, so that a replica's nodes get ready one by one; and doubtful nodes, to learn whether they live.
    first = state.settings.first_node
    claims = step.claims()
    return {name for each in (trusted, everywhere) for name in choose_nodes(each, claims, state.most_groups, 1, first)}


def _has_room_for_the_run(step: Transition) -> bool:
    room = sum(node.room for node in step.state.nodes.values() if not node.refusal)
    return room >= step.state.fewest_groups


def release_idle_agents(step: Transition) -> None:
    """End the agents that the run no longer needs, so that nodes which only held older snapshots can be scaled down.

    Such nodes can then also drain.
    """
    state = step.state
    needed = {
        *state.placed_nodes,
        *chain(*state.partners.values()),
        *state.group_nodes.values(),
        *_nodes_to_prepare(step),
    }
    for name, node in state.nodes.items():
        idle = node.agent == Agent.READY or (node.draining and node.agent != Agent.NONE)
        if idle and name not in needed and name != state.settings.driver_node:
            step.actions.append(actions.EndAgent(name))


def choose_the_partners(state: ControllerState, before: Partners) -> Partners:
    """Return the nodes that should copy the present generation's snapshots."""
    if not (state.takes_snapshots and state.shape):
        return {}
    settings = state.settings
    host_bytes = settings.host_bytes(state.shape.choice)
    state_bytes = settings.state_bytes * (WITH_A_SPARE_BUFFER if state.has_spare_buffers else 1)
    return choose_partners(
        state_bytes, state.placed_nodes, state.nodes, state.aside, before, host_bytes, settings.most_partners
    )


def report_missing_partners(step: Transition) -> None:
    """Warn if a node's snapshots have no second copy, unless there is no other node that could hold one."""
    state = step.state
    staying = staying_nodes(state.nodes, state.aside)
    alone = sorted(name for name in state.node_names.keys() - state.partners.keys() if staying - {name})
    if alone and state.takes_snapshots:
        step.actions.append(actions.RecordNoPartner(state.node_names[alone[0]]))


def blame(step: Transition, nodes: Collection[str], at_once: bool) -> list[str]:
    """Count a fault against these nodes, and return those to set aside. With `at_once`, a first fault is enough."""
    state = step.state
    chosen = list[str]()
    conduct = {name: each for name, each in state.conduct.items() if name in state.nodes}
    for name in sorted(state.nodes.keys() & nodes):
        conduct[name] = conduct.get(name, NodeConduct()).after_fault(state.now, state.furthest)
        # To stand still pays if the run would not advance anyway, and a new node can come or this one is known bad.
        worth_a_wait = conduct[name].blocks_progress and (
            state.settings.autoscaled or conduct[name].is_suspect(state.now)
        )
        if (at_once or conduct[name].keeps_failing) and (worth_a_wait or step.can_go_on_without({*chosen, name})):
            chosen.append(name)
    state.conduct = conduct
    return chosen


def set_aside(step: Transition, name: str, cause: str | None = None) -> None:
    state = step.state
    conduct = state.conduct.get(name, NodeConduct()).set_aside(state.now)
    state.conduct = {**state.conduct, name: conduct}
    cause = cause or f"{MAX_FAULTS} faults began on it"
    step.actions.append(actions.RecordSetAside(name, state.nodes[name].name, cause, conduct.aside_until - state.now))


def readmit_nodes(step: Transition) -> None:
    """Take back the nodes that were set aside but do not block progress, for a run that has too few.

    A slow node, or one that fails now and then, is better than none.
    """
    state = step.state
    useful = {name for name in state.aside if not state.conduct[name].blocks_progress}
    state.conduct = {**state.conduct, **{name: replace(state.conduct[name], aside_until=state.now) for name in useful}}


def set_stragglers_aside(step: Transition) -> None:
    """Set slow nodes aside, the slowest first, and as many as make the run fastest.

    Without just one of them, the run may only wait for the next.
    """
    state = step.state
    slow = {name: by for name, by in state.stragglers.items() if name in state.nodes and name not in state.aside}
    state.slow_since = {name: state.slow_since.get(name, state.now) for name in slow}
    order = sorted(slow, key=slow.__getitem__, reverse=True)
    for count in range(len(order), 0, -1):
        leaving = order[:count]
        slowest_left = slow[order[count]] if count < len(order) else 1.0
        if any(state.now - state.slow_since[name] < STRAGGLER_SECONDS for name in leaving):
            continue
        if _is_faster_without(step, leaving, slow[order[0]] / slowest_left):
            for name in leaving:
                set_aside(step, name, f"it makes each iteration {slow[name]:.1f}x slower")
            return


def _is_faster_without(step: Transition, nodes: Collection[str], slowdown: float) -> bool:
    state = step.state
    if not (state.shape and (other := step.aim(only_ready=False, without=nodes).shape)):
        return False
    if state.settings.chooses_its_layout:
        seconds = state.chooser.seconds(state.shape.choice, state.shape.devices, state.lessons)
        return other.choice.seconds < WORTH_A_RESIZE * slowdown * seconds
    replicas = state.shape.choice.layout.data
    return is_faster_without(state.settings.global_size, replicas, other.choice.layout.data, slowdown)
