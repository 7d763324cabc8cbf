"""What data costs at one size and at ten times that size: preparing it, finding it again, and reading it.

    python -m benchmarks.scale_data [--megabytes 200]

The corpus is that of `benchmarks.data`, in files of 10 MB. The object store is a local server.
"""

import argparse
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

from benchmarks.data import bare_tokenizer, codec_for, recipe_for, write_corpus
from packtrain.data.cache import parts
from packtrain.data.cache.reading import Tokenizing
from packtrain.data.cache.token_files import FETCHED
from packtrain.data.order.samples import Samples
from packtrain.data.prepare import prepare_data
from packtrain.node.host import peak_resident_memory
from packtrain.storage.location import Location
from tests.support.object_store import CREDENTIALS, metered, object_store

FILE_MEGABYTES, VOCABULARY = 10, 49152


class Filling(Tokenizing):
    """As `data prepare` and `train` have it on one machine."""

    fills_the_store = True


def write_files(folder, megabytes, mark=""):
    """Each line of each file is another document."""
    folder.mkdir(exist_ok=True)
    text = Path(write_corpus(folder.with_suffix(".pattern"), min(FILE_MEGABYTES, megabytes))).read_text()
    for number in range(max(int(megabytes // FILE_MEGABYTES), 1)):
        (folder / f"{number:04}{mark}.jsonl").write_text(text.replace('{"text": "', f'{{"text": "{mark}{number} '))
    return folder


def prepared(recipe):
    codec_for(recipe).tokenizer.encode("warm")
    started, cpu = time.perf_counter(), time.process_time()
    prepare_data(recipe, VOCABULARY, Filling())
    return time.perf_counter() - started, time.process_time() - cpu, peak_resident_memory()


def fresh(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def locally(scratch, megabytes):
    folder = write_files(scratch / "text", megabytes)
    recipe, one_file = recipe_for(folder, scratch / "cache"), recipe_for(folder / "0000.jsonl", scratch / "cache")
    bare = [fresh(bare_tokenizer, one_file)[0]]
    seconds, cpu, memory = fresh(prepared, recipe)
    bare += [fresh(bare_tokenizer, one_file)[0] for _ in range(2)]
    write_files(folder, megabytes / 100, mark="-new")
    again = fresh(prepared, recipe)[1]
    rate = statistics.median(bare) * megabytes / FILE_MEGABYTES / seconds
    print(
        f"{megabytes} MB: {seconds:.1f} s, {rate:.2f}x the tokenizer's rate, {memory >> 20} MiB; "
        f"1% more takes {again / cpu:.1%} of the CPU time",
        flush=True,
    )
    return recipe


def on_s3(recipe, scratch, megabytes):
    """The cache has these documents' parts already, so they are parsed again and uploaded, but not tokenised."""
    with object_store() as store, metered(store) as (bucket, meter):
        for path in (scratch / "text").iterdir():
            Location.of(path).copy_to(store.bucket / f"text/{path.name}")
        recipe = recipe.override({"data.sources": str(bucket / "text"), "run.dir": str(bucket / "run")})
        fresh(prepared, recipe)
        for case, cache in (("a second preparation", "cache"), ("a new head", "other")):
            before = meter.received
            seconds = fresh(prepared, recipe.override({"data.cache": scratch / cache}))[0]
            print(f"  {case}: {seconds:.1f} s, {(meter.received - before) / megabytes / 1e6:.4%} of the corpus fetched")
        waiting_for_data(
            recipe.override({"data.sources": str(store.bucket / "text"), "run.dir": str(store.bucket / "run")}), scratch
        )


def waiting_for_data(recipe, scratch):
    from tests.support.bare import Bare

    tokens = sum(path.stat().st_size for path in (scratch / "cache").glob("*/parts/*.npy"))
    small = {"model.config.num_hidden_layers": 2, "batch.global_size": 2, "train.iterations": 12, "checkpoint.every": 0}
    recipe = recipe.override(small | {"data.store": recipe.run.dir, "data.disk_budget_gb": tokens / 5e9})
    bare = Bare()
    here, there = (
        bare.train(recipe.override({"data.cache": scratch / cache, "run.dir": scratch / f"run-{cache}"}))
        for cache in ("cache", "other")
    )
    assert here["loss"] == there["loss"]
    assert not list(there.prepared.data.root.glob("parts/*"))
    waited, took = sum(there["data_ms"][1:]), sum(there["iteration_ms"][1:])
    print(
        f"  with a fifth of its {tokens / 1e6:.0f} MB of tokens as the budget: the same losses, and "
        f"{waited / took:.2%} of the time waiting, at {took / 11:.0f} ms an iteration; "
        f"{(there.prepared.data.root / FETCHED).stat().st_blocks * 512 / 1e6:.1f} MB on the disk",
        flush=True,
    )


def reading(scratch):
    """One corpus, cut into parts of two sizes."""
    corpus, readers = write_corpus(scratch / "reading.jsonl", 32), {}
    for count in (64, 4096):
        with mock.patch.object(parts, "PART_BYTES", int(26e6 / count)):
            data = prepare_data(recipe_for(corpus, scratch / f"parts-{count}"), VOCABULARY)
        readers[len(data.files()) - 3] = Samples(data.plan, data.root), []
    for first in range(0, 4000, 8):
        for samples, times in readers.values():
            started = time.perf_counter()
            samples.train(range(first, first + 8))
            times.append((time.perf_counter() - started) / 8)
    for count, (_, times) in readers.items():
        print(f"a sample's read at {count:,} parts: {statistics.mean(times) * 1e6:.0f} microseconds", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=200, help="of the smaller corpus")
    smaller = parser.parse_args().megabytes
    os.environ.update(CREDENTIALS)
    with tempfile.TemporaryDirectory() as folder:
        reading(Path(folder))
        for megabytes in (smaller, 10 * smaller):
            (scratch := Path(folder) / str(megabytes)).mkdir()
            on_s3(locally(scratch, megabytes), scratch, megabytes)
            shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
