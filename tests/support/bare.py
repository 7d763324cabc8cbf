"""Training with real ranks, DeepSpeed and collectives, but without Ray."""

from dataclasses import dataclass, replace

import torch

from packtrain import Run
from packtrain.checkpoint.shards import StateReader
from packtrain.checkpoint.state import Progress, SavedState
from packtrain.checkpoint.store import StoredCheckpoint
from packtrain.driver.tasks import training_tasks
from packtrain.layout.devices import oldest_capability
from packtrain.layout.ranks import Layout
from packtrain.metrics.log import Log
from packtrain.metrics.records import Collator, RankRecord
from packtrain.node.calls import HeldTask
from packtrain.node.fork_server import ForkServer
from packtrain.node.launch import TRAIN, Generation
from packtrain.node.local import describe_node, messages_of, start_locally
from packtrain.node.messages import Saved
from packtrain.preparation.launch_plans import LaunchPlanner
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.preparation.questions import with_completions_as_text
from packtrain.runs.folder import RunFolder
from packtrain.runs.steering.steer import steer
from packtrain.storage.location import Location
from packtrain_models.boxes import Box

_ALSO_PRELOADED = ("packtrain_models.from_transformers.shard", "transformers.models.llama.modeling_llama")


def weights_of(checkpoint, kind="weight"):
    reader = StateReader(checkpoint.state)
    return {
        name: torch.from_numpy(reader.read(name, Box.whole(spec.shape), kind)).view(spec.shape)
        for name, spec in checkpoint.parameters.items()
        if kind in spec.kinds
    }


@dataclass
class Result:
    prepared: PreparedRun
    records: list
    checkpoints: dict[int, StoredCheckpoint]
    others: list

    def __getitem__(self, key):
        return [record[key] for record in self.records]

    @property
    def weights(self):
        return weights_of(self.checkpoints[max(self.checkpoints)])


class Bare:
    def __init__(self, device="cpu", preloaded=()):
        """`preloaded` names further modules that the fork server imports, so that the ranks need not."""
        self.device, self.server = device, ForkServer(device, (*_ALSO_PRELOADED, *preloaded) if device == "cpu" else ())
        self.node = describe_node(self.server, device)

    def train(
        self,
        recipe,
        restore=None,
        entry=TRAIN,
        snapshots=False,
        each=lambda record: None,
        other=lambda message: None,
        attempt=None,
        optimizer=None,
        steps=None,
    ):
        """`steps` has the rows of each iteration, for a recipe without sources."""
        generation = Generation(attempt=attempt or "local", snapshots=snapshots)
        if restore:
            generation = replace(generation, restore=restore.state, last_checkpoint=restore.iteration)
        prepared, launch = self.launch(recipe, generation, entry, optimizer)
        plan, layout, precision = launch.plan, launch.plan.layout, launch.plan.run.precision
        store, collator, saved = RunFolder(Location.of(recipe.run.dir)).checkpoints, Collator(), {}
        result = Result(prepared, [], {}, [])
        ranks = self.start(prepared, launch)
        iterations = range(generation.first_iteration, plan.run.last_iteration + 1) if steps else ()
        held = [send_tasks(ranks, layout, training_tasks(steps[n - 1], plan, n)) for n in iterations]
        for message in messages_of(ranks):
            if isinstance(message, RankRecord):
                if record := collator.add(message):
                    record = with_completions_as_text(record, recipe, prepared.data.codec)
                    result.records.append(record)
                    each(record)
            elif isinstance(message, Saved):
                saved.setdefault(message.progress, []).append(message.shard)
            else:
                result.others.append(message)
                other(message)
        del held
        for progress, shards in saved.items():
            store.commit(progress, shards, prepared.about(precision, progress.iteration), prepared.config.parameters)
            result.checkpoints[progress.iteration] = store.open(progress.iteration)
        return result

    def launch(self, recipe, generation, entry=TRAIN, optimizer=None):
        """Return the prepared run, and what its ranks are started with."""
        prepared = PreparedRun.prepare(recipe, Log(quiet=True))
        prepared = prepared.with_optimizer(optimizer) if optimizer else prepared
        parallel = recipe.at(generation.first_iteration).parallel
        layout = Layout.of(parallel, parallel.replicas[1])
        precision = "fp32" if recipe.train.precision == "auto" else recipe.train.precision
        memory = min((gpu["memory"] for gpu in self.node["gpus"]), default=1 << 40)
        planner = LaunchPlanner(replace(prepared, entry=entry), self.device, precision, generation.first_iteration)
        plan = planner.plan(layout, memory, capability=oldest_capability(self.device, [self.node]))
        return prepared, planner.launch(plan, generation)

    def start(self, prepared, launch, ranks=None):
        return start_locally(self.server, self.node, launch, prepared.data.root, prepared.input_folders(), ranks)

    def run(self, recipe, restore=None, entry=TRAIN, steps=None):
        """Train, and leave as much of a run folder as exporting and scoring need."""
        result, folder = self.train(recipe, restore, entry, steps=steps), RunFolder(Location.of(recipe.run.dir))
        folder.recipe.write(recipe.to_yaml().encode())
        folder.write_summary({"state": "finished"})
        for name, content in result.prepared.tokenizer_files().items():
            (folder.tokenizer / name).write(content)
        return result, Run(recipe.run.dir)


def send_tasks(ranks, layout, tasks):
    """Give each replica's ranks its task, as the driver does for a Trainer's call. Keep the result until they end."""
    held = [HeldTask(0, task) for task in tasks]
    for rank in ranks.pids:
        ranks.send(rank, held[layout.place_of(rank)["data"].rank].call)
    return held


def checkpoint_of(prepared, iteration):
    """What a checkpoint of this run would say, with no tensors."""
    progress = Progress(iteration, prepared.data.plan.phase(iteration).samples(iteration).stop)
    return StoredCheckpoint(SavedState(progress, (), ""), prepared.about("fp32", iteration), prepared.config.parameters)


def steered(prepared, checkpoint, accepted=False):
    return steer(prepared, checkpoint, RunFolder(Location.of(prepared.recipe.run.dir)), accepted)
