import dataclasses
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtrain.checkpoint.upgrades import upgraded_manifest
from packtrain_models.adapters import projections, with_lora, with_new_rows
from packtrain_models.boxes import Box
from packtrain_models.parameters import TensorSpec
from packtrain_models.placement import AxisPosition, Units, cut_along
from packtrain_models.registry import read_config
from packtrain_models.sharding import boxes_of
from packtrain_models.stored_table import table_from_json, table_to_json
from tests.support.tiny_models import ODD_LLAMA

# By the end of a tensor's name, the split that manifests up to version 4 stored for it. The first match counts.
SPLITS = {
    "trainable_tokens_delta": "whole_for_vocabulary",
    ("embed_tokens.weight", "lm_head.weight"): "vocabulary_rows",
    ("q_norm.weight", "k_norm.weight", "o_proj.lora_B.weight", "down_proj.lora_B.weight"): "whole_for_heads",
    ("norm.weight", "o_proj.bias"): "whole_between_layers",
    ("o_proj.weight", "o_proj.lora_A.weight"): "query_columns",
    ("down_proj.weight", "down_proj.lora_A.weight"): "mlp_columns",
    "lora_A.weight": "whole_for_heads",
    ("q_proj.weight", "q_proj.bias", "q_proj.lora_B.weight"): "query_rows",
    ("gate_proj.weight", "up_proj.weight", "gate_proj.lora_B.weight", "up_proj.lora_B.weight"): "mlp_rows",
    "value_head.weight": "whole",
    "": "kv_rows",
}


@pytest.fixture
def config():
    """It has a tensor of each of the ten splits."""
    qwen3 = read_config(ODD_LLAMA | {"model_type": "qwen3", "head_dim": 10, "attention_bias": True})
    adapted = with_new_rows(with_lora(qwen3.with_new_tokens((263,)), projections(qwen3), 3, 1.0))
    return adapted.with_parameters({"value_head.weight": TensorSpec((1, 54))})


def test_the_splits_of_earlier_manifests_become_the_same_placements(config):
    stored = json.loads(json.dumps(table_to_json(config.parameters)))
    for name, spec in stored.items():
        del spec["placement"], spec["whole_slots"]
        spec["split"] = next(split for endings, split in SPLITS.items() if name.endswith(endings))
    assert len({spec["split"] for spec in stored.values()}) == 10
    manifest = upgraded_manifest({"about": {"config": config.to_hf()}, "parameters": stored, "shards": []}, 4)
    assert table_from_json(manifest["parameters"]) == config.parameters


def test_a_table_is_read_back_as_it_was_stored(config):
    fused = TensorSpec((2, 22, 5), cut_along(1, Units(3, 4, users=2), Units(10)), layer=0, slots=())
    table = config.parameters | {"fused": dataclasses.replace(fused, whole_slots=(("rows", (2, 22)),))}
    assert table_from_json(json.loads(json.dumps(table_to_json(table)))) == table


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.integers(1, 3), st.integers(1, 6), st.data())
def test_a_ranks_boxes_are_its_part_of_a_tensor_cut_along_any_dimension(shape, width, ranks, data):
    dim = data.draw(st.integers(0, len(shape) - 1))
    units = Units(shape[dim], width)
    shape[dim] *= width
    spec = TensorSpec(tuple(shape), cut_along(dim, units))
    values = np.arange(math.prod(shape)).reshape(shape)
    whole = Box.whole(spec.shape)
    for rank, held in enumerate(np.array_split(np.arange(shape[dim]).reshape(-1, width), ranks)):
        place = {"tensor": AxisPosition(ranks, rank)}
        part = values.take(held.flatten(), dim)
        found = [
            value for box in boxes_of(spec, place) for value in values.reshape(whole.shape)[box.within(whole)].flat
        ]
        assert (spec.shape_at(place), found) == (part.shape, part.flatten().tolist())
