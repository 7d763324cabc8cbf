"""One run from its start to its end, under faults that overlap."""

import random
from collections import Counter
from dataclasses import replace

from packtrain.elastic import actions, events
from packtrain.elastic.faults import MAX_ATTEMPTS
from packtrain.elastic.state import ControllerSettings, Lifecycle
from packtrain.node.messages import FailureKind
from packtrain.recipe.running import ENDLESS
from tests.support.simulator.choosers import MadeUpChooser
from tests.support.simulator.driver import SimulatedDriver, Stored
from tests.support.simulator.loop import STEPS, LoopDriver
from tests.support.simulator.rescue import Rescue
from tests.support.simulator.world import KEPT_PROCESS_BROKE, NEVER, World

# Ranks in a group, groups in a replica, the most replicas and groups on a node; and how often each is drawn.
SHAPES = {(1, 1, 3, 1): 6, (2, 2, 2, 1): 4, (2, 1, 6, 2): 4, (4, 3, 4, 2): 2, (8, 4, 16, 1): 1}
FAULTS = {
    "kill_rank": 6, "kill_node": 4, "kill_nodes": 2, "kill_partners": 1.5, "drain": 5, "join": 6, "hang": 3,
    "kill_group": 2, "freeze_group": 0.5, "stall_warm_up": 5, "kill_agent": 2, "kill_aggregator": 2,
    "storage_outage": 2, "resize": 2, "spoil_node": 1, "slow_node": 1, "unfit_node": 1, "rival_run": 3,
    "spoil_processes": 1, "shrink_memory": 0.7, "stop": 0.5, "bad_data": 0.1,
    "kill_driver": 1, "kill_head": 0.7, "kill_rescuer": 8, "kill_new_driver": 3,
}  # fmt: skip
# Those that need no driver. The last two happen only during a rescue.
WITHOUT_A_DRIVER = ("kill_node", "kill_nodes", "storage_outage", "kill_rescuer", "kill_new_driver")
FAULTS_IN_A_RUN = 100
LONGEST_STALL = 600.0  # seconds without a new fault; it allows for several hangs that only their silence gives away
LONGEST_JOIN = 40.0  # seconds in which a run with a stated layout takes every replica that there is room for


class Trial:
    def __init__(self, seed, counts, shares_experts=False, has_a_loop=False):
        """With `has_a_loop`, the rows come from the user's own loop."""
        self.has_a_loop = has_a_loop
        self.counts = counts
        draw = self.draw = random.Random(seed)
        ((group_size, stages, most, self.room),) = draw.choices(list(SHAPES), SHAPES.values())
        expert = 2 if most % 2 == 0 and shares_experts else 1
        fewest = draw.choice((1, 1, max(1, most // 2), most))
        self.replicas = fewest + -fewest % expert, most
        settings = ControllerSettings(
            group_size=group_size,
            stages=stages,
            fewest_replicas=self.replicas[0],
            iterations=ENDLESS if has_a_loop else 250,
            state_bytes=1 << 30,
            driver_node="head",
            global_size=97,
            chooser_for=None,
            chooses_its_layout=draw.random() < 0.5,
            checkpoint_interval=draw.choice((0, 8, 15, "auto")),
            most_partners=draw.choice((1, 2, 2)),
            storage_timeout=draw.choice((200.0, 1800.0)),
            autoscaled=draw.random() < 0.5,
            step=expert,
        )
        chooser = MadeUpChooser(settings)
        settings = replace(settings, chooser_for=lambda _: chooser)
        self.world = World(draw, settings, draw.choice((20, 1000)), draw.choice(((None,), ("x", "y", "z"))))
        self.stored = Stored()
        self.full_size = -(-most * stages // self.room)
        for _ in range(self.full_size):
            self.world.add_machine(self.room)
        self.new_driver()

    def new_driver(self):
        world = self.world
        world.forget_the_driver()
        self.rescue = self.stored.ticket = None
        self.driver = (LoopDriver if self.has_a_loop else SimulatedDriver)(
            world, self.stored, self.replicas, self.counts
        )
        self.stop_requested = False
        self.calm_since = self.changed_at = world.now
        self.furthest = self.driver.furthest

    # Faults. One that finds nothing to act on returns False, and does not count.

    def _living(self):
        return [name for name in self.world.machines if name != "head" and self.world.is_alive(name)]

    def _victim(self):
        return self.world.machines[self.draw.choice(living)] if (living := self._living()) else None

    def _place(self):
        return self.draw.randrange(len(self.world.ranks.nodes))

    def _group(self, is_suitable=lambda _: True):
        groups = [each for each in self.world.groups.values() if not each.is_silent and is_suitable(each)]
        return self.draw.choice(groups) if groups else None

    def kill_rank(self):
        return bool(self.world.ranks) and self.world.fail(self._place(), FailureKind.CRASH)

    def hang(self):
        if not (ranks := self.world.ranks) or ranks.held_up_by:
            return False
        ranks.held_up_by = self._place(), self.world.now, ranks.state == "running" and self.draw.random() < 0.5

    def kill_group(self):
        return bool(group := self._group()) and self.world.silence(group, self.draw.uniform(0, 3))

    def freeze_group(self):
        return bool(group := self._group()) and self.world.silence(group, NEVER)

    def stall_warm_up(self):
        if not (group := self._group(lambda each: each.warm_at > self.world.now)):
            return False
        group.warm_at = group.warm_seconds = NEVER

    def spoil_processes(self):
        if not (group := self._group(lambda each: each.has_had_ranks)):
            return False
        group.breaks_with = self.draw.choice((FailureKind.ERROR, FailureKind.MEMORY))

    def shrink_memory(self):
        if not (ranks := self.world.ranks):
            return False
        self.world.largest_micro_size = min(self.world.largest_micro_size, ranks.micro_size // 2)

    def rival_run(self):
        """Another run takes the free devices of a node for a while, perhaps before this run has seen them."""
        if not (names := [name for name in self._living() if self.world.free_room(name) > 0]):
            return False
        name = self.draw.choice(names)
        self.world.machines[name].taken += self.world.free_room(name)
        self.world.machines[name].taken_until = self.world.now + self.draw.choice((2, 20, 60))

    def _kill(self, machine, after=0.0):
        machine.dies_at = min(machine.dies_at, self.world.now + after)
        machine.noticed_at = machine.dies_at + self.draw.uniform(1, 45)

    def kill_node(self):
        return bool(machine := self._victim()) and self._kill(machine)

    def kill_nodes(self):
        if len(living := self._living()) < 2:
            return False
        for name in self.draw.sample(living, self.draw.randint(2, min(len(living), 6))):
            self._kill(self.world.machines[name])

    def kill_partners(self):
        """A node goes together with its first partner, or with all of them."""
        living = self._living()
        if not (hosts := [name for name, chosen in self.world.partners.items() if {name, chosen[0]} <= set(living)]):
            return False
        host = self.draw.choice(hosts)
        for name in (host, *self.world.partners[host][: self.draw.choice((1, 2))]):
            if name in living:
                self._kill(self.world.machines[name])

    def drain(self):
        if not (machine := self._victim()):
            return False
        self._kill(machine, after=self.draw.choice((3, 30, 120)))
        machine.draining_from = min(machine.draining_from, self.world.now + self.draw.uniform(0, 2))

    def kill_agent(self):
        if not (machine := self._victim()) or machine.agent_since is None:
            return False
        machine.lose_agent()
        machine.lost_an_agent = True

    def join(self):
        for _ in range(max(1, self.full_size - self._healthy())):
            self.world.add_machine(self.room)
        self.changed_at = self.world.now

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
        if self.world.storage_is_away or (self.rescue and self.rescue.saw_an_outage):
            return False
        self.world.storage_away_from = self.world.now
        self.world.storage_back_at = self.world.now + self.draw.choice((3, 15, 60, 240))

    def resize(self):
        settings = self.world.settings
        replica = settings.group_size * settings.stages if settings.chooses_its_layout else 1
        self.driver.tell(events.ResizeRequested(self.draw.randint(1, self.replicas[1] * replica)))

    def stop(self):
        self.stop_requested = True
        self.driver.tell(events.StopRequested("SIGTERM was received"))

    def kill_driver(self, with_the_head=False):
        world = self.world
        if with_the_head:
            world.machines["head"].lose_agent()
        if not self.stored.ticket:
            return self.new_driver()
        self.rescue = Rescue(world, self.stored, self.counts, with_the_head)
        world.forget_the_driver()

    def kill_head(self):
        self.kill_driver(with_the_head=True)

    def kill_rescuer(self):
        if not (working := list(self.rescue.working().values())):
            return False
        self.draw.choice(working).is_killed = True

    def kill_new_driver(self):
        """Each new driver waits for the nodes anew, so without a limit the rescue would use up the run's faults."""
        return self.rescue.drivers < 3 and self.rescue.start_a_driver()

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
            world.advance(self.draw.uniform(0.2, 1.2) * self._haste())
            if faults < FAULTS_IN_A_RUN and world.now >= next_fault_at:
                kinds = WITHOUT_A_DRIVER if self.rescue else list(FAULTS)[:-2]
                (kind,) = self.draw.choices(kinds, map(FAULTS.get, kinds))
                if getattr(self, kind)() is not False:
                    faults += 1
                    self.calm_since = self.changed_at = world.now
                    self.counts.update((kind, "faults"))
                    gaps = (0.5, 2, 8) if self.has_a_loop else (0.5, 6, 20)  # a loop's runs are shorter
                    gap = self.draw.choice(gaps) * (3 if self.rescue else 1)  # some nodes should outlive a rescue
                    next_fault_at = world.now + self.draw.expovariate(1 / gap)
            elif world.now - self.calm_since > 20 and self.draw.random() < 0.2 and not self._has_enough_nodes():
                self.join()
            if self.rescue:
                if self.rescue.tick():
                    self.new_driver()
            else:
                self.driver.tick()
                self.check_the_size()
            is_waiting = self.has_a_loop and self.driver.was_healthy_until == world.now < self.driver.waits_until
            if self.driver.furthest > self.furthest or world.storage_is_away or is_waiting:
                self.calm_since, self.furthest = world.now, self.driver.furthest
            where = "a rescue" if self.rescue else self.driver.state.lifecycle
            assert world.now - self.calm_since < LONGEST_STALL, f"the run stands still in {where}"
            if not self.rescue and self.driver.ending and self.check_ending(self.driver.ending):
                return

    def _haste(self):
        """Time passes in larger steps while nothing has moved for long."""
        world, state = self.world, self.driver.state
        if self.rescue:
            return 1 if world.now - self.changed_at < 5 else 3
        moving = world.ranks and not world.ranks.held_up_by and not (world.storage_is_away and world.finish)
        moving = moving and not (self.has_a_loop and self.driver.waits_until > world.now + 8)
        is_long = state.lifecycle != Lifecycle.STOPPING_RANKS and world.now - state.since > 15
        return 8 if is_long and not moving else 1

    def _has_enough_nodes(self):
        return self._healthy() * self.room >= self.driver.state.fewest_groups

    def check_the_size(self):
        """Once the cluster has been quiet for a while, a stated layout has every replica that there is room for."""
        world, state = self.world, self.driver.state
        if state.lifecycle != Lifecycle.TRAINING or world.finish or state.conduct or world.settings.chooses_its_layout:
            self.changed_at = world.now
        elif world.now - self.changed_at > LONGEST_JOIN:
            machines = world.machines.values()
            if all(each.taken_until < self.changed_at for each in machines) and all(
                not each.is_silent and each.warm_at != NEVER for each in world.groups.values()
            ):
                unit = world.settings.stages * world.settings.step
                room = min(sum(each.room for each in machines if each.dies_at == NEVER), state.most_groups)
                assert len(state.placement) >= room - room % unit, "the run leaves a whole replica idle"
                self.counts["sizes checked"] += 1
            self.changed_at = world.now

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
            samples = [sample for each in stored.records for sample in each]
            count = driver.trained_rows if self.has_a_loop else settings.iterations * settings.global_size
            assert samples == list(range(count)), "a sample was lost or repeated"
            return True
        world.now, world.bad_data_at = max(world.now, world.storage_back_at), None
        if world.largest_micro_size < 1:  # the user has freed some memory
            world.largest_micro_size = 1
        self.new_driver()
        return False

    def _reason(self, ending):
        last = STEPS if self.has_a_loop else self.world.settings.iterations
        if not ending.error and self.stored.checkpoint.iteration == last:
            return "complete"
        if not ending.error:
            assert self.stop_requested, "the run says that it succeeded, and it did not"
            return "stopped"
        if not ending.failure:
            assert not self.driver.state.generation, "a refused node ended a run that had started"
            return "no fit nodes at its start"
        assert ending.failure.cause != KEPT_PROCESS_BROKE, "a kept process ended the run"
        if ending.failure.kind == FailureKind.MEMORY:
            is_leanest = self.driver.last_start.shape.choice.micro_size == 1 and not self.driver.has_kept_processes
            assert is_leanest, "the run gave up although it had leaner settings"
            return "out of memory"
        if ending.failure.kind == FailureKind.ERROR:
            assert self.world.bad_data_at
            return "bad data"
        assert self.driver.faults_in_a_row > MAX_ATTEMPTS, "the run gave up early"
        return "too many faults in a row"


def simulate(faults, seed=0, shares_experts=False, has_a_loop=False):
    """Runs trials until they have met that many faults, and counts what happened."""
    counts = Counter()
    while counts["faults"] < faults:
        try:
            Trial(seed, counts, shares_experts, has_a_loop).run()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
        seed += 1
    return counts
