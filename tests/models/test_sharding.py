import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from packtrain.layout.stages import stage_layers
from packtrain_models.batch_builder import build_batch
from packtrain_models.boxes import Box
from packtrain_models.families.presets import PRESETS
from packtrain_models.files.weights import RandomWeights, load_weights
from packtrain_models.layers.collectives import TensorGroup
from packtrain_models.layers.execution import Execution, sharding_of
from packtrain_models.layers.model import StagePart
from packtrain_models.parts.attention import HeadSplit
from packtrain_models.registry import build_model, read_config
from tests.support.tiny_models import ODD_LLAMA


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 30), st.data())
def test_a_run_of_elements_becomes_boxes_in_order(rows, columns, limit, data):
    start = data.draw(st.integers(0, rows * columns))
    stop = data.draw(st.integers(start, rows * columns))
    box, values = Box(3, 3 + rows, 2, 2 + columns), np.arange(rows * columns).reshape(rows, columns)
    parts = list(box.run(start, stop, limit))
    assert [value for part in parts for value in values[part.within(box)].flat] == list(range(start, stop))
    assert all(part.size <= max(limit, columns) for part in parts)


@given(st.integers(1, 8), st.integers(1, 8), st.data())
def test_each_kv_head_has_one_owner_and_reaches_all_who_use_it(kv_heads, group, data):
    ranks = data.draw(st.integers(1, kv_heads * group))
    splits = [HeadSplit.of(kv_heads * group, kv_heads, ranks, rank) for rank in range(ranks)]
    assert [head for split in splits for head in split.owned] == list(range(kv_heads))
    assert [query for split in splits for query in split.queries] == list(range(kv_heads * group))
    assert all(set(split.used) <= {*split.owned, *split.lent} for split in splits)


def test_stages_are_balanced_with_the_output_layer_counted():
    llama3 = read_config(PRESETS["llama3-8b"])  # its output layer costs about two layers
    assert [len(layers) for layers in stage_layers(llama3, 2, 8192)] == [17, 15]
    seven = read_config(ODD_LLAMA | {"num_hidden_layers": 7})
    assert [list(layers) for layers in stage_layers(seven, 3, 37)] == [[0, 1], [2, 3, 4], [5, 6]]


@pytest.mark.parametrize(
    ("preset", "count"),
    [("llama2-7b", 6_738_415_616), ("llama2-13b", 13_015_864_320), ("llama2-70b", 68_976_648_192),
     ("llama3-8b", 8_030_261_248), ("llama3.2-1b", 1_235_814_400), ("smollm2-135m", 134_515_008)],
)  # fmt: skip
def test_the_shards_of_a_preset_add_up_to_its_published_size(preset, count):
    config, total = read_config(PRESETS[preset]), 0
    for stage, layers in enumerate(stage_layers(config, 4, 4096)):
        for rank in range(8):
            with torch.device("meta"):
                model = build_model(config, Execution(TensorGroup(rank, 8)), StagePart(layers, stage == 0, stage == 3))
            shardings = [(sharding_of(each), each.numel()) for each in model.parameters()]
            total += sum(size for sharding, size in shardings if sharding.kind.counts_on(rank))
    assert total == config.parameter_count == count


def test_initial_weights_depend_on_the_seed_alone():
    config = read_config(ODD_LLAMA)

    def read(box, seed=0, name="lm_head.weight"):
        RandomWeights(config, seed).read(name, box, out := torch.empty(box.shape))
        return out

    whole = read(Box(0, 600, 0, 700))
    assert torch.equal(read(Box(251, 533, 17, 519)), whole[251:533, 17:519])
    assert whole[[0, 599], [0, 699]].tolist() == pytest.approx([0.064544, 0.0219764], abs=1e-6)  # in every release
    assert whole.std().item() == pytest.approx(0.05, rel=0.01)
    assert not torch.equal(read(Box(0, 600, 0, 700), seed=1), whole)
    assert not torch.equal(read(Box(0, 600, 0, 700), name="model.embed_tokens.weight"), whole)


def test_the_loss_is_the_same_in_any_chunks_and_blocks_fused_or_not(monkeypatch):
    from packtrain_models.devices.sizes import CPU
    from packtrain_models.layers.kernels import Kernels

    config, results = read_config(ODD_LLAMA), []
    ids = torch.randint(263, (3, 37), generator=torch.Generator().manual_seed(0))
    batch = build_batch(ids, ids.roll(1).where(ids > 50, -100), torch.arange(37).expand(3, -1))
    for rows, columns, fused in ((512, 512, False), (7, 512, False), (512, 29, False), (7, 29, False), (7, 29, True)):
        monkeypatch.setattr(CPU, "logit_rows", rows)
        monkeypatch.setattr(CPU, "logit_columns", columns)
        model = build_model(config, Execution(kernels=Kernels(lambda kernel: kernel.function) if fused else Kernels()))
        load_weights(model, RandomWeights(config, 0))
        for scale in (0.75, 0.25):  # the second pass adds to the gradients of the first
            ((total := model(batch, scale=scale)) * scale).backward()
        results.append([total, *(parameter.grad for parameter in model.parameters())])
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=1e-5, atol=1e-4)


def test_the_model_needs_none_of_the_platforms_dependencies():
    code = "import sys, packtrain_models.layers.decoder, packtrain_models.files.weights; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "torch" in loaded
    assert not {"ray", "deepspeed", "datasets", "pydantic", "packtrain"} & set(loaded)
