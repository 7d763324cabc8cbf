"""`packtrain.Trainer` on real ranks, but without Ray, a controller or a run folder."""

import itertools
import queue

from packtrain import Trainer
from packtrain.data.step_source import TrainerSource
from packtrain.driver.requests import ScoreRequest, StepRequest
from packtrain.driver.tasks import ScoringCall, training_tasks
from packtrain.layout.ranks import Layout
from packtrain.metrics.log import Log
from packtrain.metrics.records import RankRecord, merge
from packtrain.node.calls import RankAnswer
from packtrain.node.launch import Generation, Launch
from packtrain.node.local import messages_of
from packtrain.preparation.launch_plans import LaunchPlanner
from packtrain.preparation.prepared_run import PreparedRun
from tests.support.bare import send_tasks


class BareTrainer(Trainer):
    def __init__(self, bare, recipe):
        self._bare = bare
        super().__init__(recipe)

    def _drive(self, recipe, log, accept_changes):
        requests, woken = self._requests, queue.SimpleQueue()
        requests.wake_with(lambda: woken.put(None))
        try:
            requests.prepared = PreparedRun.prepare(recipe, Log(quiet=True), source=TrainerSource())
            requests.precision = "fp32" if recipe.train.precision == "auto" else recipe.train.precision
            layout = Layout.of(recipe.parallel, recipe.parallel.replicas[1])
            plan = LaunchPlanner(requests.prepared, self._bare.device, requests.precision).plan(layout, 1 << 40)
            ranks = self._bare.start(requests.prepared, Launch(plan, Generation(snapshots=False)))
            messages = messages_of(ranks)
            try:
                while True:
                    for request in requests.waiting():
                        requests.take(request)
                        requests.answer(request, self._carry_out(request.asked, plan, ranks, messages))
                    if requests.has_ended:
                        break
                    woken.get()
            finally:
                ranks.close()
            self._ending.set_result(None)
        except Exception as error:
            requests.fail(error)
            self._ending.set_exception(error)

    def _carry_out(self, asked, plan, ranks, messages):
        following, layout = self._requests.iteration + 1, plan.layout
        if isinstance(asked, StepRequest):
            tasks, result_of = training_tasks(asked.rows, plan, following), merge
        elif isinstance(asked, ScoreRequest):
            scoring = ScoringCall(asked, plan, following)
            tasks, result_of = scoring.tasks(), scoring.result
        else:
            tasks, result_of = [asked] * layout.data, list
        held = send_tasks(ranks, layout, tasks)
        answers = itertools.islice(
            (each for each in messages if isinstance(each, RankAnswer | RankRecord)), len(ranks.pids)
        )
        result = result_of(sorted(answers, key=lambda each: each.rank))
        del held
        self._requests.iteration += isinstance(asked, StepRequest)
        return result
