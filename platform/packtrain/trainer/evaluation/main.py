"""What a rank runs for `packtrain eval`. It holds the weights, and has no optimiser."""

from __future__ import annotations

import torch

from packtrain.checkpoint.export import ReadBox
from packtrain.checkpoint.shards import StateReader
from packtrain.checkpoint.state import SavedState
from packtrain.model.exported import reader_of
from packtrain.node.launch import Launch, RankSpec
from packtrain.node.link import Link
from packtrain.node.messages import Done
from packtrain.trainer.communication.mesh import join
from packtrain.trainer.engine.shard_model import initial_source, model_builder
from packtrain.trainer.evaluation.examiner import TaskScorer
from packtrain.trainer.step.feed import Feed
from packtrain.trainer.step.pipeline import PipelineStage
from packtrain_models.boxes import Box
from packtrain_models.files.weights import load_weights
from packtrain_models.parameters import ParameterTable


class _SavedWeights:
    """Reads the tensors that a checkpoint holds, and leaves the frozen ones as they are."""

    def __init__(self, state: SavedState, table: ParameterTable) -> None:
        self._reader = StateReader(state)
        self._table = table

    def read(self, name: str, box: Box, out: torch.Tensor) -> None:
        if not self._table[name].is_frozen:
            out.copy_(torch.from_numpy(self._reader.read(name, box)))


def evaluate(link: Link, launch: Launch, spec: RankSpec) -> None:
    """Send the driver each replica's `LossMeans`, for each global batch of the validation samples.

    Then the first rank sends each task's results, with what was chosen for each item.
    """
    plan = launch.plan
    restore = launch.generation.restore
    torch.set_num_threads(spec.threads)
    mesh = join(plan, spec, link)
    model = model_builder(plan, mesh, link)()
    if not restore or any(tensor.is_frozen for tensor in plan.run.config.parameters.values()):
        load_weights(model, initial_source(plan.run, spec, mesh.device))
    if restore:
        load_weights(model, _SavedWeights(restore, plan.run.config.parameters), skip_quantized=True)
    stage = PipelineStage(model, mesh, link, plan)
    for work in Feed(plan, spec, mesh).validation(1):
        means = stage.losses.means(mesh.clock.read(mesh.context.sum_(stage.score(work))))
        if mesh.reports_for_replica:
            link.send(means)

    def trained() -> ReadBox:
        run = plan.run
        if restore:
            return StateReader(restore).read
        return reader_of(run.config, run.recipe.seed, spec.weights_folder, spec.adapter_folder)

    fields = TaskScorer(plan, mesh, stage, 1).fields(spec, link, trained, by_item=True)
    if mesh.rank == 0:
        link.send(fields.get("tasks", {}))
    link.send(Done(0))
