import contextlib
import os

import pytest

from tests.support.cluster import Cluster, Driver, eventually, kill, title
from tests.support.guides import with_this_python


@pytest.fixture(scope="session")
def shared_cluster():
    path = with_this_python({"PATH": os.environ["PATH"]})  # a job runs the head's `python`
    with Cluster(is_warm=True, include_dashboard=True, environment=path) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """A head and two nodes of 2 CPUs, free of earlier runs."""
    with contextlib.suppress(TimeoutError):
        eventually(lambda: not shared_cluster.leftovers(), "end to the last test's processes", 30)
    left = {process.pid: title(process) for process in shared_cluster.leftovers()}
    for pid in left:  # so that one test's leak fails one test
        kill(pid)
    assert left == {}
    ordinary = [node for node in shared_cluster.nodes if shared_cluster.made_with[node] == (2, {})]
    for node in shared_cluster.nodes.keys() - ordinary[:2]:
        shared_cluster.kill(node)
    shared_cluster.add(2, 2 - len(shared_cluster.nodes))
    return shared_cluster


@pytest.fixture
def start(tmp_path):
    """Starts drivers, and ends those that a test leaves running."""
    drivers, clusters = [], set()

    def start(recipe, cluster=None, entry=None, environment=(), **options):
        clusters.update([cluster] if cluster else [])
        if entry:
            options |= {"command": ("-m", "tests.support.train_with", entry)}
        drivers.append(
            Driver(recipe, tmp_path, {**(cluster.environment if cluster else {}), **dict(environment)}, **options)
        )
        return drivers[-1]

    yield start
    for cluster in clusters if any(driver.process.poll() is None for driver in drivers) else ():
        cluster.end_rescuers()
    for driver in drivers:
        driver.__exit__()


@pytest.fixture
def endless(make_recipe):
    return lambda **more: make_recipe(
        **{"train__iterations": 100_000, "optim__schedule": "constant", "optim__lr": 1e-4} | more
    )


@pytest.fixture
def assert_undisturbed(bare, tmp_path):
    def check(recipe, records):
        alone = {"train.iterations": len(records), "parallel": {}, "run.dir": tmp_path / "undisturbed"}
        expected = bare.train(recipe.override(alone | {"checkpoint.every": 0, "batch.micro_size": "auto"}))
        assert [record["iteration"] for record in records] == expected["iteration"]
        assert [record["loss"] for record in records] == pytest.approx(expected["loss"], rel=1e-4)

    return check


@pytest.fixture
def connected(cluster, monkeypatch):
    """This process, after its own `ray.init`."""
    import ray

    from packtrain.cluster.ray_internals import on_loopback

    for name, value in cluster.environment.items():
        monkeypatch.setenv(name, value)
    with on_loopback():
        ray.init(cluster.address, log_to_driver=False)
    yield
    assert ray.is_initialized()
    eventually(lambda: ray.available_resources().get("CPU") == 4, "release of the run's CPUs", 20)
    ray.shutdown()
