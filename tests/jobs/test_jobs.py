"""Ray jobs on a team's cluster. The tests share its runs, and so follow each other in order."""

import functools
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
import requests

from packtrain import Run
from packtrain.cluster.gauges import FROM_RECORD
from tests.support import browser
from tests.support.cluster import eventually, has_namespaces, kill, namespace
from tests.support.installs import ROOT
from tests.support.team_cluster import TeamCluster

pytestmark = [pytest.mark.cluster, pytest.mark.slow]
OURS = r"iteration \d+/|(run|model|data|validation|dashboard|report|progress|layout|checkpoint|finished)\b|  \d|global"
OURS += "|still starting: "  # on a busy machine
RAYS = r".*(Runtime env is setting up|Running entrypoint for job)"


def command(team, *arguments, **variables):
    environment = os.environ | team.client | variables
    arguments = [sys.executable, "-m", "packtrain", *map(str, arguments)]
    return subprocess.run(arguments, env=environment, capture_output=True, text=True, timeout=200)


def patiently(condition, what, seconds=150):
    return eventually(lambda: time.sleep(0.4) or condition(), what, seconds)


def has_advanced(folder, iterations=3):
    return (folder / "run.json").exists() and (Run(folder).status()["iteration"] or 0) >= iterations


def hold_back(folder):
    """Stop a run's ranks for most of each second, which is too short to be a hang. The cores are needed elsewhere."""
    patiently(lambda: has_advanced(folder, 1), "iteration")
    while Run(folder).status()["state"] == "running":
        ranks = [event for event in Run(folder).events() if event["event"] == "layout"][-1]["ranks"]
        for number, seconds in ((signal.SIGSTOP, 0.8), (signal.SIGCONT, 0.2)):
            for rank in ranks:
                kill(rank["pid"], number)
            time.sleep(seconds)


def task_states(team, job):
    """Count a job's tasks by their state, as its page does for the progress bar."""
    filters = {"filter_keys": "job_id", "filter_predicates": "=", "filter_values": team.job(job)["job_id"]}
    summary = team.get("/api/v0/tasks/summarize", **filters)["data"]["result"]["result"]["node_id_to_summary"]
    return sum((Counter(each["state_counts"]) for each in summary["cluster"]["summary"].values()), Counter())


@pytest.fixture(scope="module")
def team():
    with TeamCluster() as cluster:
        cluster.start()
        yield cluster


@pytest.fixture(scope="module")
def endless(team, make_recipe, corpus, tmp_path_factory):
    """A job from `packtrain submit`, whose data is gone from this machine by the time it starts."""
    scratch = tmp_path_factory.mktemp("endless")
    steady = {"train.iterations": 100_000, "optim.schedule": "constant", "optim.lr": 1e-4, "parallel.data": [1, 2]}
    (scratch / "sums.jsonl").write_text('{"prompt": "1+1=", "choices": ["2", "3"], "answer": 0}\n')
    scored = {"data.validation": 0.1, "train.validate_every": 3, "evaluation.tasks": [str(scratch / "sums.jsonl")]}
    recipe = make_recipe().override(steady | scored | {"run.dir": scratch / "endless"})
    (scratch / "recipe.yaml").write_text(recipe.to_yaml())
    local = shutil.copy(corpus, scratch)
    done = command(team, "submit", scratch / "recipe.yaml", f"data.sources={local}", "--address", team.url, "--json")
    os.remove(local)
    assert (done.returncode, done.stderr) == (0, "")
    threading.Thread(target=hold_back, args=(scratch / "endless",), daemon=True).start()
    return json.loads(done.stdout)["job_id"], recipe, scratch / "endless"


def test_the_command_in_a_recipes_header_succeeds_beside_another_run(team, endless):
    (header,) = re.findall(r"(?m)^#   ray (job submit .*)", (ROOT / "recipes/quickstart.yaml").read_text())
    job, submit, *rest = shlex.split(header)
    done = team.ray(job, submit, "--submission-id=header", "--no-wait", *rest, "train.iterations=12")
    assert done.returncode == 0, done.stdout + done.stderr
    folder = team.folder / "packtrain/runs/quickstart"  # not in the job's own folder, which Ray deletes
    patiently(lambda: team.job("header")["status"] in ("SUCCEEDED", "FAILED"), "end to the job")
    log = team.log("header")
    assert (team.job("header")["status"], Run(folder).checkpoints()) == ("SUCCEEDED", [12]), log
    assert [line for line in log.splitlines() if not re.match(f"{OURS}|{RAYS}", line)] == []
    assert f"dashboard: {team.url}" in log
    patiently(lambda: task_states(team, "header") == {"FINISHED": 100}, "full progress bar", 30)

    patiently(lambda: has_advanced(endless[2]), "iterations of the other run")
    groups = {
        re.sub(r"group=\d+, at first ", "", each["repr_name"]): each
        for each in team.listed("actors")
        if each["class_name"] == "RankGroup"
    }
    assert sorted(groups) == [
        "RankGroup(run=endless, replica=0, stage=0, ranks=0)",
        "RankGroup(run=endless, replica=1, stage=0, ranks=1)",
        "RankGroup(run=quickstart, replica=0, stage=0, ranks=0-1)",
        "RankGroup(run=quickstart, replica=1, stage=0, ranks=2-3)",
    ]
    (layout,) = (event for event in Run(folder).events() if event["event"] == "layout")
    assert groups["RankGroup(run=quickstart, replica=1, stage=0, ranks=2-3)"]["pid"] == layout["ranks"][3]["group_pid"]
    times = [[record["time"] for record in Run(each).metrics()] for each in (folder, endless[2])]
    assert times[1][0] < times[0][-1] and times[0][0] < times[1][-1]  # they did train at once
    assert ({record["world_size"] for record in Run(folder).metrics()}, len(times[0])) == ({4}, 12)


@browser.needs_browser
def test_a_browser_finds_the_job_its_log_and_its_ranks_in_the_dashboard(team, endless):
    job, _, folder = endless
    patiently(lambda: has_advanced(folder), "iterations")
    with browser.page() as page:
        page.goto(f"{team.url}/#/jobs")
        page.get_by_role("dialog").locator("input").fill(team.token)
        page.keyboard.press("Enter")
        page.get_by_role("row").filter(has_text=job).get_by_role("link").first.click()
        page.get_by_text(re.compile(r"iteration \d+/ 100000 \| consumed samples")).first.wait_for()
        report = re.search(r"(?m)^progress: .* left, loss .* devices, .* done; report: (\S+)$", team.log(job))[1]
        page.goto(report)  # the dashboard's cookie lets it in
        drawn = page.evaluate("document.getElementById('loss').data[0].x.length")
        assert re.match(r"running at iteration \d+ of 100,000 .* left", page.locator("#live").inner_text())
        page.wait_for_function(f"() => document.getElementById('loss').data[0].x.length > {drawn}")
        assert page.refused == []
        page.goto(f"{team.url}/#/actors")
        row = page.get_by_role("row").filter(has_text=re.compile(r"RankGroup\(run=endless, .* ranks=1\)"))
        row.get_by_role("link").first.click()
        page.get_by_text("[rank 1] started as process").first.wait_for()


def test_the_live_report_needs_the_dashboards_token_and_takes_no_orders(team, endless):
    patiently(lambda: has_advanced(endless[2]), "iterations")
    (url,) = (event["url"] for event in Run(endless[2]).events() if event["event"] == "report")
    right, wrong = ({"Authorization": f"Bearer {token}"} for token in (team.token, "wrong"))
    refused = [requests.get(url), requests.get(f"{url}/plotly.js", headers=wrong), requests.get(url, auth=("a", "b"))]
    assert [answer.status_code for answer in refused] == [401] * 3
    assert "device-hours" in requests.get(url, auth=("", team.token)).text
    assert requests.get(f"{url}/recipe.yaml", headers=right).status_code == 404
    assert requests.post(url, headers=right).status_code == 501


@pytest.mark.skipif(not shutil.which("prometheus"), reason="needs Prometheus on the PATH")
def test_prometheus_sees_the_runs_own_figures_and_no_rank_that_has_gone(team, endless):
    patiently(lambda: has_advanced(endless[2]), "iterations")
    run, label = Run(endless[2]), f'{{run="{endless[2]}"}}'
    written = json.loads(command(team, "monitoring", "--json", RAY_TMPDIR=str(team.folder)).stdout)
    query = team.prometheus(Path(written["prometheus"]))

    def agrees():
        """An export may fall between the setting of two gauges, so one that is whole must turn up."""
        series = query(f'{{__name__=~"ray_packtrain_({"|".join(FROM_RECORD)})",{label[1:]}')
        seen = {each["metric"]["__name__"].removeprefix("ray_packtrain_"): float(each["value"][1]) for each in series}
        if len(seen) == len(series) == len(FROM_RECORD):
            record = next(run.stream(int(seen["iteration"])))
            return seen == {name: record[name] for name in FROM_RECORD}

    def ranks():
        return sorted(each["metric"]["rank"] for each in query(f"ray_packtrain_rank_tokens_per_s{label}"))

    patiently(agrees, "scrape that equals metrics.jsonl", 60)
    board = json.loads(Path(written["dashboard"]).read_text())
    for target in (target for panel in board["panels"] for target in panel["targets"]):
        eventually(functools.partial(query, target["expr"].replace("$run", ".+")), f"data for {target['expr']}", 20)
    assert query(re.search(r"\((\w+),", board["templating"]["list"][1]["query"])[1])
    (group,) = requests.get(f"http://{query.address}/api/v1/rules").json()["data"]["groups"]
    assert [rule["health"] for rule in group["rules"]] == ["ok"] * 5
    active = {rule["name"] for rule in group["rules"] if rule["state"] != "inactive"}
    assert active <= {"PacktrainStraggler"}  # on a busy machine, a rank may really be one
    patiently(lambda: ranks() == ["0", "1"], "series of both ranks")
    run.resize(1)
    patiently(lambda: ranks() == ["0"] and query(f"ray_packtrain_world_size{label} == 1"), "end to rank 1's series")
    assert [each["value"][1] for each in query(f"ray_packtrain_restarts{label}")] == ["1"]
    ended = query('ray_packtrain_state{run=~".*quickstart"} == 1')  # its driver has gone
    assert [each["metric"]["state"] for each in ended] == ["finished"]


@pytest.mark.soak
def test_a_stopped_job_continues_where_packtrain_is_installed(team, endless, cluster, tmp_path, assert_undisturbed):
    job, recipe, folder = endless
    patiently(lambda: has_advanced(folder), "iterations")
    assert team.ray("job", "stop", job).returncode == 0
    run = Run(folder)
    stopped = run.status()
    assert (team.job(job)["status"], stopped["state"]) == ("STOPPED", "stopped")
    assert run.checkpoints()[-1] == stopped["iteration"] == len(run.metrics())
    files = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file()) + team.log(job).encode()
    assert (team.token.encode() in files, team.storage_key.encode() in files) == (False, False)

    (tmp_path / "more.yaml").write_text(recipe.override({"train.iterations": stopped["iteration"] + 3}).to_yaml())
    submit = [sys.executable, "-m", "ray.scripts.scripts", "job", "submit", f"--address={cluster.dashboard()}", "--"]
    done = subprocess.run(
        [*submit, Path(sys.executable).with_name("packtrain"), "train", tmp_path / "more.yaml"],
        env=os.environ | cluster.environment | {"RAY_ADDRESS": cluster.dashboard()},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"continuing from the checkpoint of iteration {stopped['iteration']}" in done.stdout
    assert run.status()["state"] == "finished"
    assert_undisturbed(recipe, run.metrics())


def test_a_job_restarts_its_driver_and_resume_continues_a_run_whose_job_was_lost(team, make_recipe, tmp_path):
    steady = {"train.iterations": 100_000, "optim.schedule": "constant", "parallel.data": 1, "checkpoint.every": 3}
    (tmp_path / "a.yaml").write_text(make_recipe().override(steady | {"run.dir": tmp_path / "runs/a"}).to_yaml())
    job = json.loads(command(team, "submit", tmp_path / "a.yaml", "--json").stdout)["job_id"]

    def check_job():
        assert team.job(job)["status"] in ("PENDING", "RUNNING"), team.log(job)[-2000:]

    def trained_under(drivers):
        """Wait until this many drivers have trained, and return the last one's process."""
        patiently(lambda: has_advanced(tmp_path / "runs/a", 4), "iterations")
        run = Run(tmp_path / "runs/a")
        patiently(lambda: sum(each["event"] == "layout" for each in run.events()) == drivers or check_job(), "ranks")
        patiently(functools.partial(has_advanced, tmp_path / "runs/a", run.status()["iteration"] + 1), "iteration")
        return psutil.Process([each for each in run.events() if each["event"] == "start"][-1]["driver_pid"])

    trained_under(1).kill()
    driver = trained_under(2)
    assert (team.job(job)["status"], "restart 1 of 10" in team.log(job)) == ("RUNNING", True)
    assert json.loads(command(team, "resume", tmp_path / "runs", "--json").stdout) == []
    driver.parent().kill()
    patiently(lambda: team.job(job)["status"] == "FAILED", "end to the job")
    (resumed,) = json.loads(command(team, "resume", tmp_path / "runs", "--json").stdout)
    job = resumed["job_id"]
    trained_under(3)
    stopped = json.loads(command(team, "stop", resumed["dir"], "--json").stdout)
    assert stopped["state"] == "stopped"
    assert [each["iteration"] for each in Run(resumed["dir"]).metrics()] == list(range(1, stopped["iteration"] + 1))
    patiently(lambda: team.job(job)["status"] == "SUCCEEDED", "end to the job")


def test_a_job_that_fails_says_so_and_a_wrong_token_is_named(team, tmp_path):
    done = command(team, "submit", "quickstart", "data.sources=/nowhere/a.jsonl", f"run.dir={tmp_path}", "--follow")
    assert (done.returncode, "/nowhere/a.jsonl matches no file" in done.stdout) == (2, True)
    assert team.job(re.search(r"submitted (\S+)", done.stderr)[1])["status"] == "FAILED"
    done = command(team, "submit", "quickstart", RAY_AUTH_TOKEN="another-clusters-token")
    assert (done.returncode, done.stderr.count("\n"), "refused the token" in done.stderr) == (2, 1, True)


def test_the_manuals_example_of_a_job_runs(team, tmp_path):
    (example,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/platform.md").read_text())
    done = subprocess.run(
        [sys.executable, "-c", example], cwd=tmp_path, env=os.environ | team.client, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    *streamed, last = done.stdout.splitlines()
    assert ([line.split()[0] for line in streamed], last) == (list(map(str, range(1, 11))), "finished 10")


def test_a_job_brings_the_users_objective_and_ends_at_once_on_its_error(team, preferences, tmp_path):
    (tmp_path / "mine").mkdir()
    example = (ROOT / "recipes/slic.py").read_text()
    failing = "        self.calls = getattr(self, 'calls', 0) + 1\n        assert self.calls < 4, 'my own bug'\n"
    (tmp_path / "mine/loss.py").write_text(
        example.replace("        chosen, rejected =", f"{failing}        chosen, rejected =")
    )
    recipe = f"model: {{preset: tiny}}\nobjective: mine.loss:SLiC\ndata: {{sources: {preferences}, seq_len: 99}}\n"
    (tmp_path / "own.yaml").write_text(recipe + "batch: {global_size: 2}\ntrain: {iterations: 9}\n")
    done = command(team, "submit", tmp_path / "own.yaml", f"run.dir={tmp_path / 'run'}", "--follow")
    run = Run(tmp_path / "run")
    assert (done.returncode, len(run.history()["reward_margin"])) == (1, 3), done.stdout
    assert re.search(
        r'mine/loss.py", line \d+, in __call__\n +assert self.calls < 4.*\n(.*\n)?.*my own bug', done.stdout
    )
    assert "trainer/step/" not in done.stdout
    assert [each["kind"] for each in run.events() if each["event"] == "fault"] == ["error"]


@pytest.mark.soak
@pytest.mark.skipif(not has_namespaces(), reason="needs namespaces")
def test_a_laptop_that_cannot_read_the_folder_steers_the_job_by_its_id(team, make_recipe, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    steady = {"train.iterations": 100_000, "optim.schedule": "constant", "parallel.data": 1}
    (tmp_path / "a.yaml").write_text(make_recipe().override(steady | {"run.dir": shared / "runs/it's $(a)"}).to_yaml())
    with namespace("--mount", setup=f"mount -t tmpfs none {shared}") as (_, laptop):

        def python(*arguments, status=0):
            command = [*laptop, sys.executable, *map(str, arguments)]
            done = subprocess.run(command, env=os.environ | team.client, capture_output=True, text=True, timeout=200)
            assert done.returncode == status, done.stdout + done.stderr
            return done

        packtrain = functools.partial(python, "-m", "packtrain")
        submitted = packtrain("submit", tmp_path / "a.yaml", "--json")
        assert "not checked before the job was sent: whether the recipe differs" in submitted.stderr
        job, folder = (json.loads(submitted.stdout)[key] for key in ("job_id", "dir"))
        threading.Thread(target=hold_back, args=(Path(folder),), daemon=True).start()
        assert f"already running, as the job {job}" in packtrain("submit", tmp_path / "a.yaml", status=2).stderr
        assert "is not a run folder" in packtrain("status", folder, status=2).stderr
        packtrain("resize", job, 2)
        patiently(lambda: Run(folder).metrics() and Run(folder).metrics()[-1]["dp"] == 2, "second replica")
        shown = packtrain("status", job).stdout
        assert re.match(r"running at iteration \d+ of 100000", shown) and "DP2 = 2 ranks" in shown
        stopped, run = json.loads(packtrain("stop", job, "--json").stdout), Run(folder)
        assert (stopped["state"], [stopped["iteration"]]) == ("stopped", run.checkpoints()[-1:])
        assert f"iteration {stopped['iteration']}/ 100000 |" in packtrain("log", folder, "--address", team.url).stdout
        code = "import json, sys, packtrain; run = packtrain.attach(sys.argv[1])\n"
        code += "print(json.dumps([list(run.stream(2)), run.history()['loss'].tolist()]))"
        assert json.loads(python("-c", code, job).stdout) == [run.metrics()[1:], list(run.history()["loss"])]
        assert "has no job other" in packtrain("status", "other", "--address", team.url, status=2).stderr
    left = [each for each in team.get("/api/jobs/") if "request" in (each["submission_id"] or "")]
    assert {each["status"] for each in left} == {"SUCCEEDED"}
    assert max(each["start_time"] for each in left) - min(each["end_time"] for each in left) <= 10_000
