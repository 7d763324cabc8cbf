"""The log of a Trainer's steps, opened and written without ranks."""

from packtrain.data.step_source import TrainerSource
from packtrain.data.steps.reading import read_rows
from packtrain.metrics.log import Log
from packtrain.preparation.prepared_run import PreparedRun
from packtrain.runs.folder import RunFolder
from packtrain.runs.records.steps import StoredStepLog
from packtrain.runs.records.writer import Writer
from packtrain.storage.location import Location
from tests.support.rollouts import rollouts


def opened(recipe, checkpoint=0, source=TrainerSource):
    prepared = PreparedRun.prepare(recipe, Log(quiet=True), source=source())
    folder = RunFolder(Location.of(recipe.run.dir))
    log = StoredStepLog(folder, prepared, checkpoint, writer := Writer())
    folder.write_recipe(recipe, None)
    log.open()

    def step(trusted_checkpoint=0, counts=True):
        number = log.counted + 1
        log.add(number, read_rows(rollouts(number, 3), prepared.data.codec, prepared.objective).rows)
        log.count(number, trusted_checkpoint, lambda: None) if counts else None
        assert writer.drain(60)

    return log, step
