"""The shipped alert rules, under `promtool test rules`. Each series has one sample a minute."""

import shutil
import subprocess

import pytest
import yaml

from tests.support.installs import ROOT

pytestmark = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool on the PATH")
RULES = ROOT / "recipes/monitoring/alerts.yaml"


def check(folder, series, firing_at):
    """`firing_at` has, for some minutes, all alerts that fire then, by their run."""
    checks = [
        {
            "expr": 'count by (run, alertname) (ALERTS{alertstate="firing"})',
            "eval_time": f"{minute}m",
            "exp_samples": [{"labels": f'{{run="{r}",alertname="Packtrain{a}"}}', "value": 1} for r, a in runs.items()],
        }
        for minute, runs in firing_at.items()
    ]
    inputs = [{"series": f"ray_packtrain_{name}", "values": values} for name, values in series.items()]
    tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": checks}]
    (folder / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": tests}))
    for arguments in (["check", "rules", RULES], ["test", "rules", folder / "test.yaml"]):
        done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def life(run, *spans):
    """Return the series of a run that is in each `(state, minutes)` in turn. In state None it has no gauges."""
    states = [(state, minutes, n) for state, minutes in spans for n in range(minutes)]
    series = {}
    for name in {state for state, _ in spans} - {None}:
        is_live = name in ("running", "waiting")
        # A live run's timestamp advances, and an ended one's stays.
        moments = (60 * (now - n * (not is_live)) if state == name else "_" for now, (state, _, n) in enumerate(states))
        series[f'state_timestamp_seconds{{run="{run}",state="{name}"}}'] = " ".join(map(str, moments))
        flags = ("_" if state is None else int(state == name) for state, _, _ in states)
        series[f'state{{run="{run}",state="{name}"}}'] = " ".join(map(str, flags))
    return series


def test_each_alert_fires_for_its_trouble_and_not_otherwise(tmp_path):
    series = {
        'seconds_since_iteration{run="stalled"}': "0+60x30",
        'seconds_since_iteration{run="slow"}': "0+60x30",
        'iteration_ms{run="slow"}': "900000x30",
        'rank_straggling{run="uneven",rank="1"}': "1x30",
        'rank_straggling{run="uneven",rank="0"}': "0x30",
        'loss{run="nan"}': " ".join(["NaN"] * 30),
        'loss{run="sound"}': "2x30",
        'nan_iterations{run="once"}': "0x15 1x15",
    }
    firing = {"stalled": "Stalled", "uneven": "Straggler", "nan": "NonFiniteLoss", "once": "NonFiniteLoss"}
    check(tmp_path, series, {20: firing})


def test_a_run_that_vanishes_or_fails_alerts_within_ten_minutes_until_it_is_started_again(tmp_path):
    series = {
        **life("lost", ("running", 10)),
        **life("lost while waiting", ("running", 5), ("waiting", 5)),
        **life("lost after a stop", ("running", 2), ("stopped", 3), ("running", 5)),
        **life("failed", ("running", 10), ("failed", 10)),
        **life("lost and continued", ("running", 10), (None, 30), ("running", 20), ("finished", 10)),
        **life("failed and continued", ("running", 10), ("failed", 10), (None, 20), ("running", 20), ("stopped", 10)),
    }
    lasting = dict.fromkeys(("lost", "lost while waiting", "lost after a stop"), "Vanished") | {"failed": "Failed"}
    at_first = lasting | {"lost and continued": "Vanished", "failed and continued": "Failed"}
    check(tmp_path, series, {10: {}, 17: at_first, 39: at_first, 41: lasting, 300: lasting})


def test_a_run_that_ended_well_restarted_soon_or_waits_never_alerts(tmp_path):
    series = {
        **life("finished", ("running", 10), ("finished", 10)),
        **life("scraped once after its end", ("running", 10), ("finished", 1)),
        **life("stopped", ("running", 10), ("stopped", 10)),
        **life("restarted", ("running", 10), (None, 4), ("running", 10), ("finished", 10)),
        **life("waiting", ("running", 1), ("waiting", 60), ("running", 8), ("stopped", 10)),
        'seconds_since_iteration{run="waiting"}': "0+60x66 1 1 stale",
    }
    check(tmp_path, series, {minute: {} for minute in range(400)})


def test_a_run_that_has_its_devices_and_does_not_start_is_stalled(tmp_path):
    series = life("a", ("waiting", 30), ("running", 30)) | {'seconds_since_iteration{run="a"}': "0+60x59"}
    check(tmp_path, series, {38: {}, 42: {"a": "Stalled"}})
