"""`packtrain.Trainer` on real ranks, but without Ray, a controller or a run folder."""

import itertools
import queue
from dataclasses import replace

from packtrain import Trainer
from packtrain.driver.requests import Score, Step
from packtrain.driver.tasks import Scoring, training_tasks
from packtrain.layout.ranks import Layout
from packtrain.metrics.log import Log
from packtrain.metrics.records import RankRecord, merge
from packtrain.node.calls import Answer
from packtrain.node.local import messages_of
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
            requests.prepared = replace(PreparedRun.prepare(recipe, Log(quiet=True)), serves_a_loop=True)
            requests.precision = "fp32" if recipe.train.precision == "auto" else recipe.train.precision
            layout = Layout.of(recipe.parallel, recipe.parallel.replicas[1])
            launch = requests.prepared.launch(layout, self._bare.device, requests.precision, 1 << 40, snapshots=False)
            ranks = self._bare.start(requests.prepared, launch)
            messages = messages_of(ranks)
            try:
                while True:
                    for request in requests.waiting():
                        requests.take(request)
                        requests.answer(request, self._carry_out(request.asked, launch, ranks, messages))
                    if requests.has_ended:
                        break
                    woken.get()
            finally:
                ranks.close()
            self._ending.set_result(None)
        except Exception as error:
            requests.fail(error)
            self._ending.set_exception(error)

    def _carry_out(self, asked, launch, ranks, messages):
        following, layout = self._requests.iteration + 1, launch.layout
        if isinstance(asked, Step):
            tasks, result_of = training_tasks(asked.rows, launch, following), merge
        elif isinstance(asked, Score):
            scoring = Scoring(asked, launch, following)
            tasks, result_of = scoring.tasks(), scoring.result
        else:
            tasks, result_of = [asked] * layout.data, list
        held = send_tasks(ranks, layout, tasks)
        answers = itertools.islice(
            (each for each in messages if isinstance(each, Answer | RankRecord)), len(ranks.pids)
        )
        result = result_of(sorted(answers, key=lambda each: each.rank))
        del held
        self._requests.iteration += isinstance(asked, Step)
        return result
