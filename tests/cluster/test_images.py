"""A run on images through a lost node, with replicas that get no image."""

import pytest

from packtrain import Recipe
from packtrain.metrics.log import Log
from packtrain.tools.verify import verify
from packtrain_models.image_marks import is_image
from tests.support.image_models import image_model, image_records
from tests.support.prepared_data import batches

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


@pytest.fixture
def on_images(tmp_path_factory):
    records = image_records(tmp_path_factory.mktemp("records"), 61, (1, 0, 0, 0, 0, 2, 0))
    model = {"source": image_model(tmp_path_factory.mktemp("model"), "gemma3"), "vision": "all"}
    return {"model": model, "data": {"sources": [records], "seq_len": 97}, "batch": {"global_size": 3, "micro_size": 1}}


@pytest.mark.parametrize("exact", [False, pytest.param(True, marks=pytest.mark.soak)])
def test_it_keeps_its_curve_through_a_lost_node_and_on_fewer_replicas(
    cluster, start, endless, bare, on_images, tmp_path, exact
):
    recipe = endless(
        **on_images, parallel={"data": [1, 3], "zero": 3}, checkpoint__snapshot_budget=1, train__exact=exact
    )
    run = start(recipe, cluster)
    run.advance(5, dp=3)
    nodes = [rank["node"] for rank in run.ranks()]
    cluster.kill(min(nodes, key=nodes.count))
    run.advance(5, dp=2)
    records = run.stop()
    alone = {"train.iterations": len(records), "parallel": {}, "run.dir": tmp_path / "alone", "checkpoint.every": 0}
    expected = bare.train(recipe.override(alone))
    for key in ("loss", "grad_norm"):
        print(key, len(records), max(abs(a[key] / b - 1) for a, b in zip(records, expected[key], strict=True)))
        assert [record[key] for record in records] == pytest.approx(expected[key], rel=0 if exact else 1e-4, abs=0)
    if exact:
        assert run.folder.checkpoints.open(len(records)).state_digest == expected.checkpoints[len(records)].state_digest
    # Where only one of an iteration's samples has an image, some replica has none while another runs the tower.
    with_images = [int(is_image(rows.input_ids).any(1).sum()) for rows in batches(expected)]
    assert {record["dp"] for record, count in zip(records, with_images, strict=True) if count == 1} >= {2, 3}


@pytest.mark.soak
def test_verify_passes_a_layout_that_trains_the_tower(connected, on_images, tmp_path):
    settings = {"parallel": {"data": 2, "zero": 3}, "train": {"iterations": 2}, "run": {"dir": tmp_path / "run"}}
    assert verify(Recipe(**on_images, **settings), Log(quiet=True), 2, None)["ok"]
