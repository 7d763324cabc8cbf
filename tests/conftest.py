"""Nothing here imports torch until a test needs it, since pytest imports this file before it starts its workers."""

import gc
import itertools
import json
import os
import random
import sys
from types import SimpleNamespace

import pytest
from hypothesis import settings

from packtrain.node.fork_server import ForkServer
from packtrain.recipe.recipe import Recipe
from tests.support.object_store import CREDENTIALS, object_store

# Two workers share the cores, and a thread that spins while it waits would take them from the one that it waits for.
os.environ["OMP_WAIT_POLICY"] = "passive"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ.update(RAY_worker_niceness="0")  # or a cluster's ranks would get only what the other worker leaves

pytest_plugins = ["tests.support.cluster_fixtures"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# These files begin early, so that neither worker ends long after the other.
LONGEST = (
    "tests/combinations/test_training.py",
    "tests/combinations/test_tracing.py",
    "tests/tools/test_trace.py",
    "tests/trainer/test_parity.py",
    "tests/trainer/test_training.py",
    "tests/trainer/test_transformers_models.py",
)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spare the garbage collector the libraries' objects, which live as long as the process."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two pytest workers share the cores. One begins with all of the short tests that start Ray, so that they share a
    cluster. The other tests go a file at a time to whichever worker is free."""

    def group(item):
        is_short_with_ray = item.get_closest_marker("cluster") and not item.get_closest_marker("slow")
        return "ray" if is_short_with_ray else item.nodeid.partition("::")[0]

    items.sort(
        key=lambda item: (group(item) != "ray", not item.get_closest_marker("cluster"), group(item) not in LONGEST)
    )
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["PACKTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ.pop("RAY_ADDRESS", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of some hundred processes compiles Packtrain again
    os.environ.update(CREDENTIALS)


@pytest.fixture(scope="module")
def store():
    with object_store() as started:
        yield started


@pytest.fixture
def bucket(store):
    return store.bucket


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Documents from a few bytes to several samples long."""
    draw = random.Random(0)
    words = ["pack", "train", "rank", "group", "replica", "layout", "sample", "recipe", "run", "größe", "a"]
    path = tmp_path_factory.mktemp("corpus") / "corpus.jsonl"
    texts = [f"{n} " + " ".join(draw.choices(words, k=draw.choice([1, 2, 5, 9, 20]))) for n in range(300)]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


@pytest.fixture(scope="session")
def make_recipe(tmp_path_factory, corpus):
    """A small recipe with clipping at work and a run folder of its own. `a__b=1` overrides a.b."""
    from tests.support.tiny_models import ODD_LLAMA

    runs, numbers = tmp_path_factory.mktemp("runs"), itertools.count()

    def make(**overrides):
        base = Recipe(
            model={"config": ODD_LLAMA, "tokenizer": "bytes"},
            data={"sources": [corpus], "seq_len": 37},
            batch={"global_size": 7, "micro_size": 2},
            optim={"lr": 3e-3, "warmup": 2, "clip": 0.5, "eps": 1e-6},
            train={"iterations": 8, "device": "cpu"},
            run={"dir": runs / str(next(numbers))},
        )
        return base.override({key.replace("__", "."): value for key, value in overrides.items()})

    return make


@pytest.fixture(scope="session")
def bare():
    from tests.support.bare import Bare

    trainer = Bare(preloaded=["bitsandbytes"])  # importing it takes several times as long as a rank's training
    yield trainer
    trainer.server.close()


@pytest.fixture(autouse=True)
def warm_fork_server(request, monkeypatch):
    """A tool that runs in this process forks its ranks from the tests' server, which has done its imports."""

    def borrowed(device):
        if device != "cpu":
            return ForkServer(device)
        return SimpleNamespace(address=request.getfixturevalue("bare").server.address, alive=True, close=lambda: None)

    for module in ("packtrain.tools.eval", "packtrain.tools.plan.trace.tracing"):
        monkeypatch.setattr(f"{module}.ForkServer", borrowed)


@pytest.fixture
def packtrain(monkeypatch, capsys, tmp_path):
    """Run the command in this process. Returns its exit status, standard output and standard error."""
    from packtrain.cli.main import main

    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["packtrain", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def odd_llama(tmp_path_factory):
    from tests.support.reference import make_model
    from tests.support.tiny_models import ODD_LLAMA

    return make_model(tmp_path_factory.mktemp("odd-llama"), ODD_LLAMA)


@pytest.fixture(scope="session")
def preferences(tmp_path_factory):
    """Pairs of uneven lengths, whose chosen answers are the right ones."""
    draw, path = random.Random(0), tmp_path_factory.mktemp("preferences") / "pairs.jsonl"
    sums = [(draw.randrange(10 ** draw.randint(1, 4)), draw.randrange(99)) for _ in range(61)]
    pairs = ({"prompt": f"{a}+{b}?", "chosen": str(a + b), "rejected": "no" * draw.randint(1, 6)} for a, b in sums)
    path.write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return path
