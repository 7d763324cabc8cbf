"""What a rank's process runs: it joins the other ranks, scores what the objective needs, and trains."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from packtrain.node.launch import Launch, LayoutPlan, RankSpec
from packtrain.node.link import Link
from packtrain.node.messages import Done
from packtrain.trainer.communication.mesh import Mesh, connect
from packtrain.trainer.kernel_trials import choose_deterministic_kernels
from packtrain.trainer.loop import CorpusSteps, TrainingLoop
from packtrain.trainer.scoring.corpus import CorpusScoring
from packtrain.trainer.scoring.second_model import with_second_model
from packtrain.trainer.serving.server import CallServer
from packtrain.trainer.step.rank import Rank


def train(link: Link, launch: Launch, spec: RankSpec) -> None:
    """Train until the run's last iteration, or until the ranks are asked to finish."""
    plan = launch.plan
    generation = launch.generation
    torch.set_flush_denormal(True)  # on a CPU they are slow, and a converged softmax is full of them
    torch.set_num_threads(spec.threads)
    if plan.run.recipe.train.exact:
        choose_deterministic_kernels(plan.run)
    mesh_of = connect(plan, spec, link)
    mesh = mesh_of(plan)
    link.is_waiting = lambda: False

    @functools.cache
    def build_rank() -> Rank:  # as late as possible, since a second model may need all of the device's memory
        link.activity = "starting"
        return Rank(link, plan, spec, mesh)

    iteration = generation.first_iteration - 1
    if _score_the_corpus(link, launch, spec, mesh, mesh_of, build_rank):
        rank = build_rank()
        rank.load(generation.restore)
        loop = TrainingLoop(rank, generation)
        loop.run(CorpusSteps(rank, loop.feed) if plan.run.source.is_known_ahead else CallServer(rank, loop))
        iteration = rank.progress.iteration
    link.activity = "done"
    link.send(Done(iteration))


def _score_the_corpus(
    link: Link,
    launch: Launch,
    spec: RankSpec,
    mesh: Mesh,
    mesh_of: Callable[[LayoutPlan], Mesh],
    build_rank: Callable[[], Rank],
) -> bool:
    """Have the objective's scorer score the samples that lack it. Return False if asked to finish before that ends."""
    if launch.plan.scoring is None:
        return True
    second_model = launch.plan.scoring.second_model
    scoring = CorpusScoring(link, launch.plan, spec, mesh, launch.generation.first_iteration)
    if scoring.missing or second_model:  # the driver stops sending a second model to new nodes once nothing is missing
        scoring.report()
    if not scoring.missing:
        return True
    if second_model:
        return with_second_model(scoring.score, link, second_model, spec, mesh, mesh_of)
    rank = build_rank()
    rank.load(None)
    return scoring.score(rank.stage)
