import itertools
from types import SimpleNamespace

import pytest
import torch

from packtrain.errors import InputError
from packtrain.layout.devices import choose_precision, cpu_share
from packtrain.node.link import Link, Unreachable, classify
from packtrain.tools.doctor.measurements import nccl_transport
from packtrain.trainer.communication.clock import Clock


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


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "device"),
        (RuntimeError("Triton Error [CUDA]: an illegal memory access was encountered"), "device"),
        (RuntimeError("CUDA driver error: unknown error"), "device"),
        (RuntimeError("CUDA driver initialization failed, you might not have a CUDA gpu."), "device"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), "device"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "memory"),
        (RuntimeError("Triton Error [CUDA]: out of memory"), "memory"),
        (RuntimeError("CUDA error: device-side assert triggered"), "error"),
        (RuntimeError("NCCL error in: ProcessGroupNCCL.cpp:1970, unhandled cuda error"), "peer"),
        (Unreachable("the data group did not connect (no answer in 120 s)"), "network"),
    ],
)
def test_a_devices_error_is_told_from_bad_code(error, kind):
    assert classify(error, 0).kind == kind


@pytest.mark.parametrize(("reached", "phase"), [(1, "compute"), (2, "communication"), (3, "optimizer"), (4, None)])
def test_the_first_event_that_a_gpu_has_not_reached_tells_what_it_is_doing(monkeypatch, reached, phase):
    numbers = itertools.count()

    def event(**_):
        number = next(numbers)
        return SimpleNamespace(record=lambda: None, query=lambda: number < reached)

    monkeypatch.setattr(torch.cuda, "Event", event)
    (clock := Clock(torch.device("cuda"))).start(SimpleNamespace(timed_layers=dict))
    with clock.waiting():
        pass
    clock.mark("optimizer")
    assert clock.device_timer() == phase


def test_nccls_log_gives_its_transport():
    log = """
        a:1:2 [0] NCCL INFO NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB [RO]; OOB eth0:10.0.0.1<0>
        a:1:2 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[0] [send] via NET/IB/0/GDRDMA
        a:1:2 [0] NCCL INFO Channel 01/0 : 1[0] -> 0[0] [receive] via NET/IB/1/GDRDMA
    """
    assert nccl_transport(log) == "NCCL NET/IB/GDRDMA on mlx5_0, mlx5_1"
    sockets = "NCCL INFO NET/Socket : Using [0]eth0:10.0.0.1<0>\nNCCL INFO Channel 00/0 : 0[0] -> 1[1] via "
    assert nccl_transport(sockets + "NET/Socket/0") == "NCCL NET/Socket on eth0"
    assert nccl_transport(sockets + "P2P/CUMEM") == "NCCL P2P/CUMEM"


def test_auto_precision_is_what_the_oldest_gpu_is_fast_at():
    new, old = ({"gpus": [{"name": name, "capability": [major, 0]}]} for name, major in (("H100", 9), ("V100", 7)))
    assert [choose_precision("auto", "cuda", nodes) for nodes in ([new], [new, old])] == ["bf16", "fp16"]
    assert choose_precision("auto", "cpu", []) == "fp32"
    with pytest.raises(InputError, match="V100 lacks; use fp16"):
        choose_precision("bf16", "cuda", [old])


def test_ranks_share_the_real_cores():
    node = {"cores": 2, "core_flops": 100.0}
    assert [cpu_share(node, 64, ranks, None) for ranks in (1, 2, 4)] == [(2, 200.0), (1, 100.0), (1, 50.0)]


def test_a_rank_is_waiting_only_if_it_says_so_wherever_it_is_installed():
    link = Link.__new__(Link)
    link.activity, link.steps, link.device_timer = "training", 3, lambda: None
    (clock := Clock(torch.device("cpu"))).start(SimpleNamespace(timed_layers=dict))
    link.is_waiting = lambda: clock.is_waiting
    stuck = compile("beats.append(link._heartbeat(True).waiting)", "/srv/ml-pipeline/distributed/model.py", "exec")
    exec(stuck, names := {"link": link, "beats": []})
    with clock.waiting():
        exec(stuck, names)
    assert names["beats"] == [False, True]
