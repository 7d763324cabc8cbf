"""What a rank's process runs: it joins the others, loads its state, and enters the loop."""

from __future__ import annotations

import torch

from packtrain.node.link import Link
from packtrain.node.messages import Done, Launch, RankSpec
from packtrain.trainer.communication.mesh import connect
from packtrain.trainer.kernel_trials import choose_deterministic_kernels
from packtrain.trainer.loop import run_loop
from packtrain.trainer.objectives.reference import score_the_reference
from packtrain.trainer.objectives.teacher import score_with_the_teacher
from packtrain.trainer.saving.loading import StateLoader
from packtrain.trainer.serving.server import Server
from packtrain.trainer.step.feed import Feed
from packtrain.trainer.step.rank import Rank


def train(link: Link, launch: Launch, spec: RankSpec) -> None:
    torch.set_flush_denormal(True)  # on a CPU they are slow, and a converged softmax is full of them
    torch.set_num_threads(spec.threads)
    if launch.recipe.train.exact:
        choose_deterministic_kernels(launch)
    mesh_of = connect(launch, spec, link)
    mesh = mesh_of(launch)
    link.is_waiting = lambda: False
    iteration = launch.first_iteration - 1
    if not launch.distilling or score_with_the_teacher(launch.distilling, spec, mesh, mesh_of, link):
        link.phase = "starting"
        rank = Rank(link, launch, spec, mesh)
        loader = StateLoader(link, launch, spec, rank.engine)
        feed = Feed(launch, spec, mesh)
        if not launch.objective.needs_reference or score_the_reference(
            launch, rank.stage, feed, lambda: loader.load(None)
        ):
            loader.load(launch.restore)
            if launch.recipe.is_a_loop:
                Server(rank, feed).run()
            else:
                run_loop(rank, feed)
        iteration = rank.progress.iteration
    link.phase = "done"
    link.send(Done(iteration))
