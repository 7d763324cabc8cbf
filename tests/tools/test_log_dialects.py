"""The logs of Megatron-LM, old and new, and of Megatron-DeepSpeed, all of the same run."""

import pytest

from packtrain import InputError
from packtrain.storage.location import Location
from packtrain.tools.compare.measured import measure_log

ARGUMENTS = "  seq_length ........ 1024\n  world_size ........ 16\n"
DEEPSPEED = "[2030-05-05 10:00:00,000] [INFO] [config.py:988:print]   world_size ........ 4\n"
TIME = "elapsed time per iteration (ms): 4000.0 |"
DIALECTS = {
    "before micro-batches": (
        "  batch_size ........ 16\n  model_parallel_size ........ 4\n",
        " iteration {n:8d}/  300000 | " + TIME + " learning rate: 1.0E-04 | lm loss: 7.0E+00 |",
    ),
    "Megatron-LM": (
        "  tensor_model_parallel_size ... 4\n  pipeline_model_parallel_size ... 1\n"
        "  data_parallel_size ... 2\n  context_parallel_size ... 2\n",
        " [2030-05-05 10:00:00.123456] iteration {n:8d}/ 500 | consumed samples: {samples} | "
        + TIME
        + " throughput per GPU (TFLOP/s/GPU): 41.0 | global batch size:    64 |",
    ),
    "Megatron-DeepSpeed": (
        DEEPSPEED,
        " iteration {n:8d}/ 500 | consumed samples: {samples} | elapsed time per iteration (s): 4.00 | "
        "actual seqlen: 1024 | samples per second: 16.000 | tokens per gpu per second (tgs): 1024.000 |",
    ),
}


def measured(tmp_path, head, line, devices=None):
    (path := tmp_path / "log").write_text(
        ARGUMENTS + head + "".join(line.format(n=n, samples=64 * n) + "\n" for n in range(1, 9))
    )
    return measure_log("log", Location.of(path), devices, None)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect_gives_the_same_rate(tmp_path, dialect):
    found = measured(tmp_path, *DIALECTS[dialect])
    assert (found.devices, found.rate, found.notes) == (16, 1024, ())


def test_figures_that_disagree_are_named_and_none_is_chosen(tmp_path):
    head, line = DIALECTS["Megatron-DeepSpeed"]
    with pytest.raises(
        InputError, match=r"disagrees with itself .* a world size of 4 and a world size of 16; add --devices"
    ):
        measured(tmp_path, "using world size: 4\n", line)
    assert measured(tmp_path, "using world size: 4\n", line, devices=16).rate == 1024
    assert "give a global batch of 16, not 64" in measured(tmp_path, head, line.replace("16.000", "4.000")).notes[0]
