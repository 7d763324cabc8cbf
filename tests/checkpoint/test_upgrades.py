"""The manifests that releases wrote open in today's format, and are still the checkpoints that recipes have pinned."""

import json
from pathlib import Path

import pytest
import xxhash

from packtrain.checkpoint.store import CheckpointStore
from packtrain.storage.location import Location

RELEASED = Path(__file__).parents[1] / "released"
MANIFESTS = sorted(RELEASED.glob("*/*/checkpoints/*/manifest.json"))


def opened(manifest):
    stored = json.loads(manifest.read_text())
    return stored, CheckpointStore(Location.of(manifest.parents[1])).open(stored["progress"]["iteration"])


@pytest.mark.parametrize("manifest", MANIFESTS, ids=lambda path: str(path.parent.relative_to(RELEASED)))
def test_an_upgrade_keeps_the_digest_of_what_is_stored(manifest):
    stored, checkpoint = opened(manifest)
    checksums = [shard.get("checksum") or [piece[3] for piece in shard["pieces"]] for shard in stored["shards"]]
    pinned = json.dumps({"pieces": checksums, "about": stored["about"]}, sort_keys=True)
    assert checkpoint.digest == xxhash.xxh3_64_hexdigest(pinned.encode())
    assert checkpoint.about["reading_version"] == stored["about"].get("reading_version", 1)


def test_an_exact_runs_missing_conditions_get_the_values_that_they_had():
    stored, checkpoint = opened(max(RELEASED.glob("2e25653/exact/checkpoints/*/manifest.json")))
    assert "parallel.context" not in stored["about"]["exact"]
    assert checkpoint.about["exact"].items() >= {"parallel.context": 1, **stored["about"]["exact"]}.items()


def test_the_flag_of_a_quantised_tensor_becomes_its_format():
    stored, checkpoint = opened(max(RELEASED.glob("10c6302/four-bits/checkpoints/*/manifest.json")))
    flagged = {name: "nf4" for name, spec in stored["parameters"].items() if spec["quantized"]}
    formats = {name: spec.quantization.name for name, spec in checkpoint.parameters.items() if spec.quantization}
    assert formats == flagged != {}
