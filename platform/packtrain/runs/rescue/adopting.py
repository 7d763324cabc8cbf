"""The next driver's part in a rescue: it waits for the nodes, and makes a checkpoint of what they have written.

Each step can be repeated, and the ticket is removed last. So a driver that is killed here loses nothing either.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence

from packtrain.checkpoint.state import Progress
from packtrain.checkpoint.store import shard_from_json
from packtrain.data.documents.tokenizer import Codec
from packtrain.metrics.log import Log
from packtrain.metrics.records import Collator, GroupRecords, Record
from packtrain.preparation.questions import with_completions_as_text
from packtrain.recipe.recipe import Recipe
from packtrain.runs.folder import RunFolder
from packtrain.runs.lock import RunLock
from packtrain.runs.records.events import EventLog
from packtrain.runs.records.journal import last_line, open_journals, read_lines
from packtrain.runs.rescue.files import Receipt, RescueFolder, RescuerWatch, Ticket, newest_whole, revoke_rescues
from packtrain.storage.location import map_in_threads
from packtrain_models.parameters import saved_tensors
from packtrain_models.stored_table import table_from_json

_CLOCK_SECONDS = 30.0  # by which two machines' clocks may differ; an error here only changes how long a start waits


def adopt_rescue(folder: RunFolder, lock: RunLock, log: Log, codec: Codec) -> None:
    """Commit the snapshot that the nodes of a lost driver have written, if there is one, with its metrics records.

    Call it before the run's checkpoints are looked at.
    """
    rescues = RescueFolder.all_of(folder.location)
    for rescue in rescues:
        if (ticket := rescue.read_ticket()) and (receipts := _await_receipts(folder, lock, rescue, ticket, log)):
            _commit(folder, log, ticket, receipts, codec)
    if rescues:
        revoke_rescues(folder.location)
        adopted = {event["iteration"] for _, event in read_lines(folder.events) if event["event"] == "rescued"}
        folder.checkpoints.remove_unused_rescues(adopted)


def _await_receipts(folder: RunFolder, lock: RunLock, rescue: RescueFolder, ticket: Ticket, log: Log) -> list[Receipt]:
    """Wait while any node still works on the rescue. Return a receipt for each rank, or none."""
    lost_by = max(lock.earlier_lease_until, (last_line(folder.events) or {}).get("time", 0)) + _CLOCK_SECONDS
    watch = RescuerWatch(rescue, ticket, quiet_for=max(time.time() - lost_by, 0))
    for looks in itertools.count():
        watch.look()
        if not watch.working and (watch.has_seen_a_report or not watch.awaited):
            break
        if not looks:
            log.line("the last driver was lost; waiting for its nodes to write their newest snapshot")
        time.sleep(rescue.poll_seconds)
    receipts = map_in_threads(rescue.read_receipt, [watch.written[part] for part in newest_whole(watch.written)])
    return [each for each in receipts if each] if all(receipts) else []


def _commit(folder: RunFolder, log: Log, ticket: Ticket, receipts: Sequence[Receipt], codec: Codec) -> None:
    store = folder.checkpoints
    progress = Progress.from_json(receipts[0]["progress"])
    iteration = progress.iteration
    table = table_from_json(ticket["parameters"])
    saved = saved_tensors(table)
    shards = [shard_from_json(each["shard"], saved) for each in receipts]
    files = {name: size for shard in shards for name, size in shard.files.items()}
    if iteration <= max(store.iterations(), default=0) or not files.items() <= store.folder(iteration).sizes().items():
        return
    about = ticket["about"].copy()
    about["history"] = {**about["history"], "standing": receipts[0]["standing"]}
    about["identity"] = about["identity"] | {"data.seq_len": receipts[0]["longest_sample"]}
    about["is_interim"] = True
    recipe = Recipe.from_stored(about["history"]["recipe"])
    records = [with_completions_as_text(each, recipe, codec) for each in _last_records(receipts, iteration)]
    first = iteration + 1 - len(records)
    recorded = (last_line(folder.metrics) or {"iteration": ticket["restored"]})["iteration"]
    if recorded < first - 1:  # metrics.jsonl would have a gap
        return
    with open_journals(folder.metrics) as (metrics,):
        metrics.cut(lambda record: record["iteration"] >= first)
        for record in records:
            metrics.append(record)
        metrics.publish(durable=True)
    path = store.commit(progress, shards, about, table).state.folder
    with open_journals(folder.events) as (journal,):
        events = EventLog(journal, log)
        text = f"the nodes saved iteration {iteration} after the last driver was lost"
        events.add("rescued", text, iteration=iteration)
        events.add("checkpoint", f"checkpoint: {path}", iteration=iteration, path=path)
        journal.publish(durable=True)


def _last_records(receipts: Sequence[Receipt], iteration: int) -> list[Record]:
    """Merge the rank groups' records, and return the unbroken run of them that ends with this iteration."""
    collator = Collator()
    merged = (collator.add(GroupRecords.from_json(part)) for receipt in receipts for part in receipt["records"])
    by_iteration = {record["iteration"]: record for record in merged if record}
    unbroken = itertools.takewhile(by_iteration.__contains__, range(iteration, 0, -1))
    return [by_iteration[each] for each in unbroken][::-1]
