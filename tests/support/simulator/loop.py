"""The user's own loop, with its waits and calls, and `driver/serving.py`'s place between it and the dispatcher."""

from dataclasses import dataclass

from packtrain.elastic import actions, events
from packtrain.elastic.dispatch import Dispatcher
from tests.support.simulator.driver import SimulatedDriver

STEPS = 30


@dataclass(eq=False)
class Request:
    rows: range | None  # numbered through the whole run, so that a state tells which it has been trained on
    trained: int  # the rows before it, which is what a score or the weights must have seen

    @property
    def trains(self):
        return self.rows is not None


class LoopDriver(SimulatedDriver):
    """The loop is in the driver's process, so it dies with that, and goes on from the step that counts."""

    counts_steps = True

    def __init__(self, world, stored, replicas, counts):
        super().__init__(world, stored, replicas, counts)
        assert stored.counted >= stored.checkpoint.iteration, "a checkpoint holds a step that does not count"
        self.dispatcher = Dispatcher(stored.counted)
        self.requests, self.answers, self.unordered, self.writes = [], {}, [], []
        self.unwritten, self.takes_calls = {}, False
        self.returned, self.waits_until, self.step_in_hand = stored.counted, world.now, None
        self.was_healthy_until = world.now

    @property
    def trained_rows(self):
        return self.stored.steps[self.returned].stop if self.returned else 0

    def ask(self):
        draw = self.world.draw
        if self.requests or self.step_in_hand or self.returned == STEPS or self.world.now < self.waits_until:
            return
        self.waits_until = self.world.now + draw.choices((0, 3, 40, 2500), (60, 34, 5, 0.5))[0]
        # Blocks of the weights are asked for ahead, so some may still be open when the next step comes.
        self.requests = [Request(None, self.trained_rows) for _ in range(draw.choice((0, 0, 1, 3)))]
        if draw.random() < 0.8:
            self.step_in_hand = Request(range(self.trained_rows, self.trained_rows + draw.randint(1, 9)), 0)
            self.requests.append(self.step_in_hand)

    def add_answer(self, number, consumed):
        self.answers[number] = consumed

    def receive(self):
        super().receive()
        for call in self.dispatcher.recorded(len(self.samples)):
            self.requests.remove(call.request)
            self.writes.append((self.count, call))

    def poll_the_loop(self, aggregator_is_away):
        world, dispatcher = self.world, self.dispatcher
        for number in self.answers.keys() & dispatcher.open.keys():
            request = dispatcher.open[number].request
            dispatcher.close(number)
            if world.draw.random() < 0.95:  # else the answer went with its node
                assert self.answers[number] == request.trained, "a call met other weights than those of its place"
                self.requests.remove(request)
                self.counts["answers"] += 1
        self.answers = {}
        self.write(until=0.7)
        self.ask()
        for call in dispatcher.issue(self.requests):
            if call.request and call.iteration:
                self.unwritten[call.iteration] = call.request.rows
                self.writes.append((self.store, call))
            self.counts["steps trained again"] += call.request is None
            self.unordered.append(call)
        while self.unordered and self.takes_calls and not aggregator_is_away and world.draw.random() < 0.9:
            number, iteration, _ = self.unordered[0]
            if iteration and iteration not in self.unwritten and world.storage_is_away:
                break
            world.ranks.calls.append((number, iteration and (self.stored.steps | self.unwritten)[iteration]))
            del self.unordered[0]
        ranks = world.ranks
        if ranks and ranks.state == "running" and not ranks.held_up_by and not dispatcher.open:
            self.was_healthy_until = world.now
        has_ended = self.returned == STEPS and not self.requests
        return (events.CallsSeen(not dispatcher.open, dispatcher.counted if has_ended else None),)

    def write(self, until=1.0):
        while self.writes and not self.world.storage_is_away and self.world.draw.random() < until:
            write, call = self.writes.pop(0)
            write(call)

    def store(self, call):
        self.stored.steps[call.iteration] = call.request.rows
        self.unwritten.pop(call.iteration, None)

    def count(self, call):
        assert call.iteration == self.returned + 1, "a step was lost or applied twice"
        self.returned = self.stored.counted = call.iteration
        self.step_in_hand = None
        self.counts["steps"] += 1

    def commit(self, progress):
        """The same thread does all writes in order."""
        for write, call in self.writes:
            write(call)
        self.writes = []
        super().commit(progress)

    def perform(self, action):
        if isinstance(action, actions.RecordFault) and action.failure.kind == "hang":
            assert self.was_stuck, f"a wait for the loop was taken for a hang: {action.failure}"
        if isinstance(action, actions.StopRanks):
            self.was_stuck = bool(self.world.ranks.held_up_by)
        if isinstance(action, actions.FinishIteration | actions.StopRanks):
            self.dispatcher.pause()
            self.takes_calls = False
        return super().perform(action)

    def start_ranks(self, order):
        super().start_ranks(order)
        self.world.ranks.calls, self.unordered, self.takes_calls = [], [], True
        self.dispatcher.begin(self.world.ranks.progress.iteration, self.world.settings.iterations)
