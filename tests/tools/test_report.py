import math

import numpy as np
import pytest

from packtrain import InputError
from packtrain.runs.folder import RunFolder
from packtrain.storage.location import Location
from packtrain.tools.report import command as tool
from packtrain.tools.report.run_data import BUCKETS, load, thinned
from tests.support import browser
from tests.support.made_up import START, record, run_folder

MARKUP = "<img src=x onerror=alert(1)><b>bold&amp;%{y}"
CAUSE = "</script><script>alert(2)</script>"


@pytest.fixture
def shaken(tmp_path):
    records = [record(n, dp=2 if n < 30 else 1, loss=math.nan if n == 7 else 5 / n) for n in range(1, 51)]
    records[-1]["validation_loss"] = 0.25
    events = [
        {"event": "fault", "time": START + 8, "iteration": 30, "cause": CAUSE},
        {"event": "layout", "time": START + 9, "iteration": 30, "tp": 1, "pp": 1, "dp": 1},
        {"event": "resumed", "time": START + 10, "stall_s": 2.0, "cause": CAUSE},
        {"event": "end", "time": START + 20},
    ]
    return run_folder(tmp_path / MARKUP, records, events)


def test_a_million_points_become_a_few_thousand_that_keep_every_spike():
    values = np.linspace(5, 1, 1_000_000)
    values[[123_456, 777_777, 5]] = 99, -99, np.nan
    chosen = thinned(values)
    assert (len(chosen) <= 2 * BUCKETS + 2, 5 in chosen) == (True, False)
    assert {0, 123_456, 777_777, 999_999} <= set(chosen)


def test_the_wall_time_is_accounted_for(shaken):
    data = load(RunFolder(Location.of(shaken)))
    assert list(data.wall.values()) == pytest.approx([5, 5, 2, 8])
    assert (data.summary["goodput"], data.summary["tokens"], list(data.ranks)) == ("25.0%", "51,200", [0])
    assert [(mark.kind, mark.tokens) for mark in data.marks] == [("fault", 30 * 1024), ("resize", 30 * 1024)]


def test_a_run_without_iterations_or_a_wrong_target_is_refused(tmp_path, shaken):
    with pytest.raises(InputError, match="has no iterations yet"):
        tool.report([run_folder(tmp_path / "new", [])], str(tmp_path / "report.html"))
    with pytest.raises(InputError, match=r"must name an \.html file"):
        tool.report([shaken], f"{shaken}/metrics.jsonl")


@pytest.mark.slow
@browser.needs_browser
def test_the_page_draws_the_load_by_layer_and_expert(tmp_path):
    records = [record(n) | {"max_expert_load": 3 - n / 10, "idle_experts": 1} for n in range(1, 11)]
    records[4]["expert_tokens"] = {"1": [10, 0, 20], "3": [5, 5, 5]}
    path = tool.report([run_folder(tmp_path / "sparse", records)], str(tmp_path / "report.html"))
    with browser.page() as page:
        page.goto(f"file://{path}")
        page.locator("#expert_load_0 .hm image").wait_for()
        assert page.evaluate("document.getElementById('expert_load_0').data[0].z") == [[1, 0, 2], [1, 1, 1]]
        assert page.evaluate("document.getElementById('max_expert_load').data[0].y.at(-1)") == 2


@browser.needs_browser
def test_the_page_draws_offline_and_markup_stays_text(tmp_path, shaken):
    plain = run_folder(tmp_path / "plain", [record(n) for n in range(1, 21)])
    path, troubles = tool.report([shaken, plain], str(tmp_path / "report.html")), []
    with browser.page() as page:
        for event in ("dialog", "pageerror"):
            page.on(event, lambda trouble: troubles.append(trouble))
        page.goto(f"file://{path}")
        page.locator("#peak_memory_bytes .bars path").first.wait_for()
        assert page.locator(".chart").count() == page.locator(".js-plotly-plot").count() == 11
        assert page.locator("h1").inner_text() == f"{MARKUP}, plain"
        assert page.locator("#tokens_per_s .legendtext").all_text_contents() == [MARKUP, "plain", "fault", "resize"]
        assert MARKUP in page.locator("#phases .ytick").all_text_contents()
        assert CAUSE in page.locator("#Incidents").inner_text()
        assert page.evaluate("document.getElementById('loss').data.map(trace => trace.x.at(-1))") == [51200, 20480]
        toolbar, legend = (page.locator(f"#tokens_per_s .{part}").bounding_box() for part in ("modebar", "legend"))
        assert toolbar["x"] >= legend["x"] + legend["width"]
        page.get_by_label("iterations").check()
        page.wait_for_function("document.getElementById('lr').data[0].x.at(-1) == 50")
        assert page.evaluate("document.getElementById('tokens_per_s').layout.shapes.map(line => line.x0)") == [30, 30]
        assert (troubles, page.refused, page.locator("main img, main b").count()) == ([], [], 0)
