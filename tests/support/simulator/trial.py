"""One run from its start to its end, under faults that overlap."""

import random
from collections import Counter

from packtrain.elastic import actions, controller, events
from packtrain.elastic.faults import MAX_ATTEMPTS
from packtrain.elastic.state import ControllerSettings, Lifecycle
from packtrain.node.messages import FailureKind
from packtrain.recipe.sections import ENDLESS
from tests.support.simulator.driver import SimulatedDriver, Stored
from tests.support.simulator.loop import STEPS, LoopDriver
from tests.support.simulator.world import NEVER, World

# Ranks in a group, groups in a replica, the most replicas and groups on a node; and how often each is drawn.
SHAPES = {(1, 1, 3, 1): 6, (2, 2, 2, 1): 4, (2, 1, 6, 2): 4, (4, 3, 4, 2): 2, (8, 4, 16, 1): 1}
FAULTS = {
    "kill_rank": 6, "kill_node": 5, "drain": 5, "join": 6, "hang": 3, "kill_group": 2, "kill_agent": 2,
    "kill_aggregator": 2, "storage_outage": 2, "resize": 2, "spoil_node": 1, "slow_node": 1, "unfit_node": 1,
    "stop": 0.5, "kill_driver": 0.3, "bad_data": 0.1,
}  # fmt: skip
FAULTS_IN_A_RUN = 100
LONGEST_STALL = 600.0  # seconds without a new fault; it allows for several hangs that only their silence gives away


class Trial:
    def __init__(self, seed, counts, step, shares_experts=False, dispatcher=None):
        """With `dispatcher`, the rows come from the user's own loop."""
        self.dispatcher = dispatcher
        self.draw, self.counts, self.step = random.Random(seed), counts, step
        ((tensor, stages, most, self.room),) = self.draw.choices(list(SHAPES), SHAPES.values())
        expert = 2 if most % 2 == 0 and shares_experts else 1
        fewest = self.draw.choice((1, 1, max(1, most // 2), most))
        self.replicas = fewest + -fewest % expert, most
        autoscaled, timeout = self.draw.random() < 0.5, self.draw.choice((200.0, 1800.0))
        length = ENDLESS if dispatcher else 250
        settings = ControllerSettings(
            tensor, stages, self.replicas[0], length, 1 << 30, "head", 97, None, timeout, autoscaled, step=expert
        )
        self.world, self.stored = World(self.draw, settings), Stored()
        self.full_size = -(-most * stages // self.room)
        for _ in range(self.full_size):
            self.world.add_machine(self.room)
        self.new_driver()

    def new_driver(self):
        world = self.world
        for machine in world.machines.values():
            machine.lose_agent()
            machine.lost_an_agent = machine.refused = False
        world.placement, world.ranks, world.lost, world.in_flight, world.generation = None, None, {}, [], 0
        arguments = self.step, world, self.stored, self.replicas, self.counts
        self.driver = LoopDriver(*arguments, self.dispatcher) if self.dispatcher else SimulatedDriver(*arguments)
        self.stop_requested, self.calm_since, self.furthest = False, world.now, self.driver.furthest

    # Faults. One that finds nothing to act on returns False, and does not count.

    def _victim(self):
        living = [name for name in self.world.machines if name != "head" and self.world.is_alive(name)]
        return self.world.machines[self.draw.choice(living)] if living else None

    def _group(self):
        return self.draw.randrange(len(self.world.placement.nodes))

    def kill_rank(self):
        return bool(self.world.ranks) and self.world.fail(self._group(), FailureKind.CRASH)

    def hang(self):
        if not (ranks := self.world.ranks) or ranks.held_up_by:
            return False
        ranks.held_up_by = self._group(), self.world.now, ranks.state == "running" and self.draw.random() < 0.5

    def kill_group(self):
        world = self.world
        if not world.placement or world.now < world.workers_up_at:
            return False
        world.dead_groups.add(group := self._group())
        world.lose_workers(world.placement.nodes[group], after=self.draw.uniform(0, 3))
        if world.ranks:
            world.fail(group, None)

    def kill_node(self, after=0.0):
        if not (machine := self._victim()):
            return False
        machine.dies_at = min(machine.dies_at, self.world.now + after)
        machine.noticed_at = machine.dies_at + self.draw.uniform(1, 45)
        if after:
            machine.draining_from = min(machine.draining_from, self.world.now + self.draw.uniform(0, 2))

    def drain(self):
        return self.kill_node(after=self.draw.choice((3, 30, 120)))

    def kill_agent(self):
        if not (machine := self._victim()) or machine.agent_since is None:
            return False
        machine.lose_agent()
        machine.lost_an_agent = True

    def join(self):
        for _ in range(max(1, self.full_size - self._healthy())):
            self.world.add_machine(self.room)

    def unfit_node(self):
        self.world.add_machine(self.room, unfit=True, dies_at=self.world.now + 60, noticed_at=self.world.now + 70)

    def spoil_node(self):
        if not (machine := self._victim()):
            return False
        machine.bad = True

    def slow_node(self):
        if not (machine := self._victim()):
            return False
        machine.slowdown = self.draw.choice((1.6, 4.0))

    def kill_aggregator(self):
        self.driver.aggregator_back_at, self.driver.heard = self.world.now + self.draw.uniform(0.5, 4), {}

    def storage_outage(self):
        if self.world.storage_is_away:
            return False
        self.world.storage_away_from = self.world.now
        self.world.storage_back_at = self.world.now + self.draw.choice((3, 15, 60, 240))

    def resize(self):
        step = self.world.settings.step
        self.driver.tell(events.ResizeRequested(step * self.draw.randint(1, self.replicas[1] // step)))

    def stop(self):
        self.stop_requested = True
        self.driver.tell(events.StopRequested("SIGTERM was received"))

    def kill_driver(self):
        self.new_driver()

    def bad_data(self):
        self.world.bad_data_at = self.driver.furthest + 2

    # The run.

    def _healthy(self):
        """The nodes that could train. One that held the run up, by whatever bad luck, has to sit out its wait."""
        state = self.driver.state
        barred = {name for name in state.aside if state.conduct[name].blocks_progress}
        machines = (each for name, each in self.world.machines.items() if name not in barred)
        return sum(each.room > 0 and each.dies_at == NEVER and not each.bad for each in machines)

    def run(self):
        world, faults, next_fault_at = self.world, 0, 0.0
        while True:
            moving = world.ranks and not world.ranks.held_up_by and not (world.storage_is_away and world.finish)
            is_long = (
                self.driver.state.lifecycle != Lifecycle.STOPPING_RANKS and world.now - self.driver.state.since > 15
            )
            moving = moving and not (self.dispatcher and self.driver.waits_until > world.now + 8)
            world.advance(self.draw.uniform(0.2, 1.2) * (8 if is_long and not moving else 1))
            enough = self._healthy() * self.room >= self.driver.state.replicas[0] * world.settings.stages
            if faults < FAULTS_IN_A_RUN and world.now >= next_fault_at:
                (kind,) = self.draw.choices(list(FAULTS), FAULTS.values())
                if getattr(self, kind)() is not False:
                    faults, self.calm_since = faults + 1, world.now
                    self.counts.update((kind, "faults"))
                    gaps = (0.5, 2, 8) if self.dispatcher else (0.5, 6, 20)  # a loop's runs are shorter
                    next_fault_at = world.now + self.draw.expovariate(1 / self.draw.choice(gaps))
            elif not enough and world.now - self.calm_since > 20 and self.draw.random() < 0.2:
                self.join()
            self.driver.tick()
            is_waiting = self.dispatcher and self.driver.was_healthy_until == world.now < self.driver.waits_until
            if self.driver.furthest > self.furthest or world.storage_is_away or is_waiting:
                self.calm_since, self.furthest = world.now, self.driver.furthest
            assert world.now - self.calm_since < LONGEST_STALL, f"the run stands still in {self.driver.state.lifecycle}"
            if self.driver.ending and self.check_ending(self.driver.ending):
                return

    def check_ending(self, ending):
        """True if the run is complete. Otherwise the same command is run again."""
        world, driver, stored, settings = self.world, self.driver, self.stored, self.world.settings
        if isinstance(ending, actions.GiveUpOnStorage):
            assert world.now - world.storage_away_from > settings.storage_timeout
            outcome = "the storage stayed away"
        else:
            for progress in driver.commits:  # the recorder waits for these
                driver.commit(progress)
            assert stored.checkpoint.iteration >= driver.best(), "the run ended without saving its best state"
            outcome = self._reason(ending)
        self.counts[f"ended: {outcome}"] += 1
        if outcome == "complete":
            samples = [sample for each in stored.samples for sample in each]
            count = driver.trained_rows if self.dispatcher else settings.iterations * settings.global_size
            assert samples == list(range(count)), "a sample was lost or repeated"
            return True
        world.now, world.bad_data_at = max(world.now, world.storage_back_at), None
        self.new_driver()
        return False

    def _reason(self, ending):
        last = STEPS if self.dispatcher else self.world.settings.iterations
        if not ending.error and self.stored.checkpoint.iteration == last:
            return "complete"
        if not ending.error:
            assert self.stop_requested, "the run says that it succeeded, and it did not"
            return "stopped"
        if not ending.failure:
            assert not self.driver.state.generation, "a refused node ended a run that had started"
            return "no fit nodes at its start"
        if ending.failure.kind == FailureKind.ERROR:
            assert self.world.bad_data_at
            return "bad data"
        assert self.driver.faults_in_a_row > MAX_ATTEMPTS, "the run gave up early"
        return "too many faults in a row"


def simulate(faults, seed=0, step=controller.step, shares_experts=False, dispatcher=None):
    """Runs trials until they have met that many faults, and counts what happened."""
    counts = Counter()
    while counts["faults"] < faults:
        try:
            Trial(seed, counts, step, shares_experts, dispatcher).run()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
        seed += 1
    return counts
