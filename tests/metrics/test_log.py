import io

import pytest

from packtrain import InputError
from packtrain.cli.status_view import headline
from packtrain.layout.gpus import named_gpu
from packtrain.metrics.log import Log, iteration_line
from tests.support.made_up import record

VALIDATED = {"validation_loss": 2.5, "validation_perplexity": None}


class Terminal(io.StringIO):
    def isatty(self):
        return True


def logged(stream, records, total=100_000, **options):
    with Log(stream, **options) as log:
        log.mirror = (mirrored := []).append
        for each in records:
            log.iteration(each, total, each["iteration"] / total, 200_000)
    logged.mirrored = mirrored
    return stream.getvalue().splitlines()


def test_a_terminal_gets_a_table_that_fits_80_columns(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    figures = {"loss": 10.06699, "lr": 3e-4, "tokens_per_s": 4_321_000.0, "mfu": 0.412, "a_long_metric": 1.0}
    records = [record(99_998) | figures | VALIDATED | {"validation_a_long_metric": 0.5}, record(99_999) | figures]
    header, _, metrics, row = lines = logged(Terminal(), records)
    assert header.split() == ["iteration", "loss", "validation", "lr", "tokens/s", "MFU", "done", "left"]
    assert row.split() == ["99999/100000", "10.0670", "2.5000", "3.00e-04", "4.32M", "41%", "100.0%", "2d", "07h"]
    assert (metrics, max(map(len, lines)) <= 80, len(row)) == ("validation: a_long_metric 0.5", True, len(header))
    assert logged.mirrored == [iteration_line(each, 100_000) for each in records]


def test_a_file_gets_the_full_lines_and_a_flag_chooses_either():
    full = [iteration_line(record(1), 100_000)]
    assert logged(io.StringIO(), [record(1)]) == logged(Terminal(), [record(1)], style="full") == full
    assert logged(io.StringIO(), [record(1)], style="compact") == logged(Terminal(), [record(1)])
    with pytest.raises(InputError, match="use one of auto, compact, full"):
        Log(style="short")


def test_an_interval_keeps_the_first_the_last_and_the_validations():
    records = [record(n) | (VALIDATED if n == 7 else {}) for n in range(2, 12)]
    rows = logged(Terminal(), records, total=11, every=5)[1:]
    assert [row.split()[0] for row in rows] == ["2/11", "5/11", "7/11", "10/11", "11/11"]


def test_an_objective_without_a_perplexity_logs_none():
    assert "perplexity" not in iteration_line(record(1) | VALIDATED, 9)


def test_the_status_names_the_best_checkpoint():
    status = {"state": "finished", "iteration": 9, "iterations": 9, "best_checkpoint": 4}
    assert headline(status) == "finished at iteration 9 of 9, best checkpoint 4"


def test_a_card_is_known_however_its_name_is_spaced():
    assert named_gpu("RTX4090") == named_gpu("rtx-4090") == named_gpu("NVIDIA GeForce RTX 4090")
