import pytest
import torch

from packtrain.engine.devices import choose_precision, cpu_share
from packtrain.engine.link import classify
from packtrain.errors import InputError


def test_errors_are_told_apart_by_whether_they_would_repeat():
    with pytest.raises(RuntimeError) as refused:
        torch.empty(1 << 50)
    errors = {
        "memory": refused.value,
        "peer": RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer"),
        "passing": OSError(5, "Input/output error"),
        "error": KeyError("x"),
    }
    assert {kind: classify(error, 3).kind for kind, error in errors.items()} == {kind: kind for kind in errors}


def test_auto_precision_is_what_the_oldest_gpu_is_fast_at():
    new, old = ({"gpus": [{"name": name, "capability": [major, 0]}]} for name, major in (("H100", 9), ("V100", 7)))
    assert [choose_precision("auto", "cuda", nodes) for nodes in ([new], [new, old])] == ["bf16", "fp16"]
    assert choose_precision("auto", "cpu", []) == "fp32"
    with pytest.raises(InputError, match="V100 lacks; use fp16"):
        choose_precision("bf16", "cuda", [old])


def test_ranks_share_the_real_cores():
    node = {"cores": 2, "core_flops": 100.0}
    assert [cpu_share(node, 64, ranks, None) for ranks in (1, 2, 4)] == [(2, 200.0), (1, 100.0), (1, 50.0)]
