import io
import json
import math
from dataclasses import replace

import pytest

from packtrain.layout.gpus import rated_flops
from packtrain.layout.ranks import Layout
from packtrain.metrics.fields import TIMERS
from packtrain.metrics.log import Log, iteration_line
from packtrain.metrics.records import Collator, RankRecord, merge
from packtrain.metrics.stragglers import StragglerWatch


def ranks(loss=3.0, slow=None):
    shared = {
        "iteration": 20, "consumed_samples": 1280, "global_batch_size": 64, "lr": 6e-6, "grad_norm": 7.081,
        "loss_scale": 1.0, "skipped_iterations": 0, "nan_iterations": 0, "skipped": False, "loss": loss,
    }  # fmt: skip
    layout, phases = Layout(2, 2, 2), dict.fromkeys(TIMERS, 1.0)
    return [
        RankRecord(
            rank,
            f"node{rank // 4}",
            layout,
            shared,
            tokens=1000 * (1 + rank // 4),
            trained_tokens=500 * (1 + rank // 4),
            flops=4 * 10**14,
            iteration_ms=1930.0 + 10 * rank,
            timer_ms=phases,
            matmul_ms=30.0 if rank == slow else 10.0,
            matmul_flops=10**9,
            peak_flops=1e14,
            peak_memory=2**30,
        )
        for rank in range(8)
    ]


def test_the_line_has_megatrons_labels_and_counts_each_token_once():
    assert iteration_line(merge(ranks()), 1000) == (
        "iteration 20/ 1000 | consumed samples: 1280 | elapsed time per iteration (ms): 2000.0 | "
        "average overall token/sec : 1500.0 | average token/sec/GPU : 187.5 | learning rate: 6.000E-06 | "
        "global batch size: 64 | lm loss: 3.000000E+00 | loss scale: 1.0 | grad norm: 7.081 | "
        "number of skipped iterations: 0 | number of nan iterations: 0 | TFLOP/s/GPU: 50 | MFU: 50.0% | "
        "peak memory (GiB): 1.00 |"
    )


def test_a_loss_that_is_not_finite_is_null_in_json():
    record = merge(ranks(loss=math.nan))
    assert json.loads(json.dumps(record, allow_nan=False))["loss"] is None
    assert "lm loss: NAN" in iteration_line(record, 1000)


def test_a_record_comes_once_every_rank_has_reported():
    collator, parts = Collator(), ranks()
    assert [collator.add(part) for part in (*parts[:0:-1], parts[3])] == [None] * 8
    assert collator.add(parts[0]) == merge(parts)


def test_only_a_persistent_straggler_is_named_and_only_once():
    watch = StragglerWatch()
    found = [watch.add(merge(ranks(slow=slow))) for slow in [1] * 9 + [5] * 15]
    assert [each for each in found if each] == [[{"rank": 5, "node": "node1", "slowdown": 3.0}]]


def test_a_straggler_with_an_ordinary_iteration_now_and_then_is_named_and_stays_one():
    watch = StragglerWatch()
    found = [each for slow in [5, 5, 5, None] * 5 for each in watch.add(merge(ranks(slow=slow)))]
    assert found == [{"rank": 5, "node": "node1", "slowdown": 3.0}]
    slowdowns = watch.slowdowns
    assert slowdowns["node1"] > 1
    for slow in [5, None, 5, 5, None, 5] * 5:
        assert (watch.add(merge(ranks(slow=slow))), watch.current, watch.slowdowns) == ([], {5}, slowdowns)


@pytest.mark.parametrize(("rows", "slower", "slowdown"), [((6, 6), 2, 2), ((8, 4), 2, 8 / 6), ((11, 1), 20, 20 / 6)])
def test_a_straggler_with_fewer_rows_is_named_and_costs_what_remains(rows, slower, slowdown):
    """A usual replica takes 100 ms for each of the 12 rows, so two of those would take 600 ms for an iteration."""
    compute = 100.0 * rows[0], 100.0 * rows[1] * slower
    base = ranks()[0]
    shared = base.shared | {"global_batch_size": 12} | ({"replica_speeds": [1, 1 / slower]} if rows[0] > 6 else {})
    both = replace(base, layout=Layout(1, 1, 2), shared=shared, iteration_ms=max(compute))
    parts = [
        replace(both, rank=n, node=f"node{n}", tokens=50 * rows[n], timer_ms=base.timer_ms | {"compute": compute[n]})
        for n in range(2)
    ]
    record = merge([parts[0], replace(parts[1], matmul_ms=base.matmul_ms * slower)])
    watch = StragglerWatch()
    assert [each["node"] for _ in range(10) for each in watch.add(record)] == ["node1"]
    assert watch.slowdowns == {"node1": pytest.approx(slowdown, rel=1e-3)}
    for _ in range(20):  # its few products may well fit between the moments when it is held up
        watch.add(merge(parts))
    assert watch.slowdowns == ({"node1": pytest.approx(slowdown, rel=1e-3)} if rows[0] > 6 else {})


def test_a_rank_that_is_slow_in_every_other_iteration_is_no_straggler():
    watch = StragglerWatch()
    assert not any(watch.add(merge(ranks(slow=slow))) for slow in [5, None] * 50)


def test_a_straggler_that_recovers_costs_nothing_and_is_then_cleared():
    watch = StragglerWatch()
    for slow in [5] * 100 + [None] * 6:
        watch.add(merge(ranks(slow=slow)))
    assert (watch.current, watch.slowdowns) == ({5}, {"node1": 1})
    for _ in range(4):
        watch.add(merge(ranks()))
    assert (watch.current, watch.slowdowns) == (set(), {})
    assert [bool(watch.add(merge(ranks(slow=5)))) for _ in range(10)] == [False] * 9 + [True]


@pytest.mark.parametrize(
    ("name", "tflops"),
    [("NVIDIA A800-SXM4-80GB", 312), ("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA L40S", 362),
     ("NVIDIA L4", 121), ("NVIDIA H200", 989), ("Quadro T400", None)],
)  # fmt: skip
def test_a_gpus_peak_is_found_by_its_name(name, tflops):
    assert rated_flops(name, "bf16") == (tflops and tflops * 1e12)


def test_a_terminal_gets_a_bar_with_the_time_left_and_names_stay_text(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with Log(lines := io.StringIO()) as log:
        log.bar("[/bold]", 1, 4)
        log.line("[red]a line")
    shown = capsys.readouterr().err
    assert lines.getvalue() == "[red]a line\n"
    assert all(text in shown for text in ("[/bold]", "25%", "left"))
