"""Preparing data beside the bare tokenizer and `datasets.map`; how it scales; and how long ranks wait for it.

    python -m benchmarks.data

The corpus is the Python source installed on this machine, in documents of 2,000 characters, under SmolLM2's
tokenizer. Each contender runs in a fresh process, and is timed from after its imports and its tokenizer's loading.
"""

import itertools
import json
import multiprocessing
import statistics
import sysconfig
import tempfile
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from packtrain import Recipe
from packtrain.data.cache.files import cache_root
from packtrain.data.documents.tokenizer import load_codec
from packtrain.data.order.shuffling import Mixture, shuffled
from packtrain.data.prepare import prepare_data
from packtrain.model.files import tokenizer_folder
from packtrain.node.host import peak_resident_memory

MEGABYTES, SEQ_LEN, ROUNDS = 20, 1024, 3


def write_corpus(path, megabytes):
    files = (file for root in ("stdlib", "purelib") for file in sorted(Path(sysconfig.get_path(root)).rglob("*.py")))
    texts = (file.read_text(errors="ignore") for file in files)
    pieces = (text[at : at + 2000] for text in texts for at in range(0, len(text), 2000))
    with open(path, "w") as out:
        for number, piece in enumerate(itertools.cycle(pieces)):
            if out.tell() > megabytes * 1e6:
                return path
            out.write(json.dumps({"text": f"{number} {piece}"}) + "\n")


def recipe_for(corpus, cache):
    model = {"preset": "smollm2-135m", "tokenizer": "HuggingFaceTB/SmolLM2-135M"}
    return Recipe(model=model, data={"sources": [corpus], "seq_len": SEQ_LEN, "cache": cache}, train={"iterations": 1})


def codec_for(recipe):
    return load_codec(tokenizer_folder(recipe.model), None, cache_root(recipe.data.cache))


def packtrain(recipe):
    codec_for(recipe).tokenizer.encode("warm")
    started = time.perf_counter()
    prepare_data(recipe, 49152)
    return time.perf_counter() - started, peak_resident_memory()


def bare_tokenizer(recipe):
    """Texts that are in memory already, and results that are thrown away."""
    tokenizer = codec_for(recipe).tokenizer
    texts = [json.loads(line)["text"] for line in Path(recipe.data.sources[0].path).read_text().splitlines()]
    started = time.perf_counter()
    for at in range(0, len(texts), 1000):
        tokenizer.encode_batch_fast(texts[at : at + 1000])
    return time.perf_counter() - started, peak_resident_memory()


def datasets_map(recipe):
    import datasets
    from transformers import AutoTokenizer

    datasets.disable_progress_bars()
    tokenizer = AutoTokenizer.from_pretrained(recipe.model.tokenizer)

    def tokenize_and_group(batch):
        documents = tokenizer(batch["text"], return_attention_mask=False)["input_ids"]
        ids = [token for document in documents for token in (*document, tokenizer.eos_token_id)]
        return {"input_ids": [ids[at : at + SEQ_LEN] for at in range(0, len(ids) - SEQ_LEN + 1, SEQ_LEN)]}

    started = time.perf_counter()
    dataset = datasets.Dataset.from_json(recipe.data.sources[0].path, cache_dir=recipe.data.cache)
    dataset.map(tokenize_and_group, batched=True, remove_columns=["text"])
    return time.perf_counter() - started, peak_resident_memory()


def fresh(function, corpus, scratch):
    with tempfile.TemporaryDirectory(dir=scratch) as cache:
        codec_for(recipe := recipe_for(corpus, cache))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(function, recipe).result()


def main():
    from tests.support.bare import Bare

    with tempfile.TemporaryDirectory() as scratch:
        small, large = (write_corpus(f"{scratch}/{size}.jsonl", size) for size in (MEGABYTES, 10 * MEGABYTES))
        contenders = packtrain, bare_tokenizer, datasets_map
        rounds = [[fresh(function, small, scratch) for function in contenders] for _ in range(ROUNDS)]
        (ours, memory), (bare, _), (mapped, _) = (
            map(statistics.median, zip(*runs, strict=True)) for runs in zip(*rounds, strict=True)
        )
        print(f"{MEGABYTES} MB: {ours:.2f} s; {bare / ours:.2f}x the tokenizer's rate, {mapped / ours:.2f}x map's")
        seconds, peak = fresh(packtrain, large, scratch)
        print(
            f"ten times the corpus: {seconds / ours:.1f}x the time, {peak / memory:.2f}x the memory ({peak >> 20} MiB)"
        )

        tracemalloc.start()
        mixture, started = Mixture([0.7, 0.2, 0.1]), time.perf_counter()
        for index in range(0, 10**9, 10**6):
            shuffled(mixture.locate(index)[1], 10**9, 0)
        spent, peak = (time.perf_counter() - started) / 1000, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"the order of a billion samples: {spent * 1e6:.0f} microseconds a sample, {peak:,} bytes")

        overrides = {
            "data.sources": small,
            "parallel": {"data": 2},
            "train.iterations": 40,
            "run.dir": f"{scratch}/run",
        }
        result = Bare().train(Recipe.load("quickstart", overrides | {"data.cache": f"{scratch}/cache"}))
        waited, took = sum(result["data_ms"][1:]), sum(result["iteration_ms"][1:])
        print(f"ranks wait for data {waited / took:.2%} of the time, at {took / 39:.0f} ms an iteration")


if __name__ == "__main__":
    main()
