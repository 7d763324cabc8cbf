"""Reading weights gives the library's values, at a cost that grows only with what is read."""

import io
import json
import subprocess
import sys
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from packtrain_models.boxes import Box
from packtrain_models.files.hf_folder import write_tensors
from packtrain_models.files.weights import FolderWeights
from packtrain_models.registry import read_config
from packtrain_models.stored import tensors
from packtrain_models.stored.tensors import TYPES, ExportedTensor, StoredTensor, tensors_in_file, torch_type
from tests.support.reference import make_model
from tests.support.tiny_models import ODD_QWEN_MOE


def as_bytes(tensor):
    return tensor.flatten().view(torch.uint8).tolist()


@pytest.mark.parametrize("dtype", TYPES)
def test_any_rows_of_any_type_are_those_that_were_saved(dtype, tmp_path):
    content = torch.randint(2 if dtype == "BOOL" else 256, (5, 3, 2 * TYPES[dtype][1]), dtype=torch.uint8)
    stack = content.view(torch_type(dtype))
    save_file({"stack": stack, "scalar": stack[1, 1, 1].clone(), "empty": stack[:, :0].clone()}, tmp_path / "file")
    stored = tensors_in_file(tmp_path / "file")
    for start, stop in ((0, 5), (1, 3), (4, 99), (2, 2)):
        rows = stored["stack"].read(start, stop)
        assert (rows.dtype, rows.shape) == (stack.dtype, stack[start:stop].shape)
        assert as_bytes(rows) == as_bytes(stack[start:stop])
    assert as_bytes(stored["scalar"].read(0, 1)) == as_bytes(stack[1, 1, 1])
    assert stored["empty"].read(0, 5).shape == (5, 0, 2)


def test_a_tensor_at_an_odd_offset_is_aligned_and_changing_it_leaves_the_file_alone(tmp_path):
    written = {"odd": ExportedTensor((3,), lambda: [torch.ones(3)], "U8")}
    written["after"] = ExportedTensor((9,), lambda: [torch.arange(9.0)])
    write_tensors(written, content := io.BytesIO(), "F32")
    (path := tmp_path / "file").write_bytes(content.getvalue())
    stored = tensors_in_file(path)
    after = stored["after"].read(2, 9)
    assert (after.data_ptr() % 4, after.tolist()) == (0, list(range(2, 9)))
    stored["odd"].read(0, 3).zero_()
    assert path.read_bytes() == content.getvalue()


@pytest.mark.parametrize("box_size", [1, 200, 10**6], ids=["by rows", "within experts", "whole"])
def test_a_header_is_parsed_once_and_each_experts_matrix_is_read_once(box_size, tmp_path, monkeypatch):
    folder = make_model(tmp_path, ODD_QWEN_MOE)
    config = read_config(json.loads((folder / "config.json").read_text()))
    opened, reads = [], Counter()
    safe_open, read_raw = tensors.safe_open, StoredTensor.read_raw
    monkeypatch.setattr(tensors, "safe_open", lambda *given: opened.append(given) or safe_open(*given))
    monkeypatch.setattr(StoredTensor, "read_raw", lambda each, *rows: reads.update([each.key]) or read_raw(each, *rows))
    weights, saved = FolderWeights(config, folder, 0), load_file(folder / "model.safetensors")
    for name in (name for name, spec in config.parameters.items() if spec.is_by_expert):
        values = torch.empty((whole := Box.whole(config.parameters[name].shape)).shape)
        for box in whole.run(0, whole.size, box_size):
            weights.read(name, box, values[box.within(whole)])
        assert values.equal(torch.cat([saved[part.key] for part in weights.stored[name].parts]))
    assert (len(opened), set(reads.values())) == (1, {1})


def test_reading_weights_imports_neither_the_layers_nor_the_compiler():
    code = "import sys, packtrain.tools.average, packtrain.runs.exporting; print(*sys.modules)"
    imported = set(
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    )
    assert "packtrain_models.files.weights" in imported
    assert not imported & {"torch._dynamo", "packtrain_models.layers", "transformers", "ray"}
