import json
import math
import os
import shutil

import pytest

from packtrain import Run
from packtrain.data.images.corners import CORNERS
from tests.support.cluster import eventually, kill
from tests.support.guides import Guide, with_this_python
from tests.support.installs import ROOT, dependencies_only, git_copy, pip

pytestmark = [pytest.mark.cluster, pytest.mark.slow]


@pytest.fixture
def on_the_cluster(cluster):
    yield with_this_python(os.environ | cluster.environment | {"RAY_API_SERVER_ADDRESS": cluster.dashboard()})
    for driver in cluster.processes("-m packtrain train"):  # the job of a test that failed
        kill(driver.pid)


@pytest.mark.hub
@pytest.mark.soak
def test_fine_tuning_runs_as_written_from_a_wheel(tmp_path):
    variables = dependencies_only(tmp_path / "python")
    pip(variables, "wheel", git_copy(tmp_path / "source"), f"--wheel-dir={tmp_path}")
    pip(variables, "install", "--ignore-installed", *tmp_path.glob("*.whl"))
    (home := tmp_path / "empty").mkdir()
    with Guide("fine-tuning", home, variables) as guide:
        guide.run("cat > chats.jsonl")
        guide.run("packtrain data prepare")
        assert "<|im_end|>⟧" in guide.run("packtrain data show")
        assert "facts: 0.0% of 3" in guide.run("packtrain eval")
        assert "facts: 100.0% of 3" in guide.run("packtrain train")
        guide.run("packtrain export")
        assert guide.run("packtrain generate").strip() == "An otter named Quillon keeps it."
        guide.run("packtrain train")
        guide.run("packtrain export")
        assert json.loads((home / "my-adapter/adapter_config.json").read_text())["r"] == 16
        guide.run("packtrain train")
        guide.run("cat > pairs.jsonl")
        guide.run("packtrain train")
        first, *_, last = Run(home / "runs/dpo").metrics()
        assert (first["loss"], last["reward_accuracy"]) == (pytest.approx(math.log(2), rel=1e-4), 1)
        guide.run("packtrain export")
        assert guide.run("packtrain list").count("finished") == 4
        assert guide.run("python").strip() == "An otter named Quillon keeps it."


def test_the_first_hour(on_the_cluster, tmp_path):
    shrunk = {
        "llama3.2-1b": "tiny",
        "4096": "64",
        "global_size: 64": "global_size: 8",
        "data: 4": "data: 1",
        "data=8": "data=2",
        "30, device: cuda": "6, device: cpu",
        "/shared": str(tmp_path),
    }
    with Guide("first-hour", tmp_path, on_the_cluster, shrunk) as guide:
        assert "all-reduce" in guide.run("packtrain doctor")
        assert "parallel.tensor=" in guide.run("packtrain plan").splitlines()[-1]
        guide.run("packtrain verify")
        guide.run("packtrain train")
        guide.run("packtrain train")
        first, second = (list(Run(tmp_path / "runs" / name).history()["loss"]) for name in ("first", "second"))
        assert second == pytest.approx(first, rel=1e-4)
        assert "parallel.tensor" in guide.run("packtrain compare")
        guide.run("packtrain report")
    assert (tmp_path / "report.html").exists()


@pytest.mark.soak
def test_pre_training_outlasts_a_lost_node(cluster, on_the_cluster, bucket, corpus, tmp_path):
    (bucket / "corpus/a.jsonl").write(corpus.read_bytes())
    shrunk = {
        "llama3.2-1b": "tiny",
        "HuggingFaceTB/SmolLM2-135M": "bytes",
        "49152": "257",
        "4096": "32",
        "0.001": "0.1",
        "global_size: 256": "global_size: 5",
        "[8, 32]": "[1, 3]",
        "pretrain 8": "pretrain 1",
        "cuda": "cpu",
        '"s3://my-bucket/corpus"': f'"{bucket / "corpus"}"',
        '"s3://my-bucket/runs/pretrain"': f'"{bucket / "spot/pretrain"}"',
        "s3://my-bucket/runs/pretrain": f"'{bucket / 'spot/pretrain'}'",
        "s3://my-bucket/runs": f"'{bucket / 'spot'}'",
    }

    def layouts():
        return [each["ranks"] for each in run.events() if each["event"] == "layout"]

    with Guide("spot-pretraining", tmp_path, on_the_cluster, shrunk) as guide:
        guide.run("packtrain plan")
        guide.run("packtrain submit")
        eventually((bucket / "spot/pretrain/metrics.jsonl").size, "records")
        run = Run(str(bucket / "spot/pretrain"))
        assert "running at iteration" in guide.run("packtrain status")
        assert "running" in guide.run("packtrain list")
        cluster.kill(next(node for node in cluster.nodes if node.startswith(layouts()[-1][-1]["node"][:8])))
        eventually(lambda: len(layouts()[-1]) == 2, "layout without the node")
        guide.run("packtrain resize")
        eventually(lambda: len(layouts()[-1]) == 1, "layout of one replica")
        guide.run("packtrain stop")
        done = run.status()["iteration"]
        log = guide.run(
            "packtrain submit", f"train.iterations={done + 2} optim.decay_start={done + 1} --accept-changes"
        )
        assert f"continuing from the checkpoint of iteration {done}" in log
        guide.run("packtrain export")
        guide.run("packtrain report")
    assert (tmp_path / "my-model/config.json").exists()
    assert [record["iteration"] for record in run.metrics()] == list(range(1, done + 3))


@pytest.mark.soak
def test_annealing_and_going_back(on_the_cluster, tmp_path):
    with Guide("annealing", tmp_path, on_the_cluster) as guide:
        guide.run("packtrain train")
        before = Run(tmp_path / "runs/base").metrics()
        guide.run("packtrain train")
        first, *_, last = Run(tmp_path / "runs/decay").metrics()
        assert (first["loss"], last["lr"]) == pytest.approx((before[40]["loss"], 3e-4))
        guide.run("packtrain report")
        assert "builtin:python-docs" in guide.run("packtrain data show")
        guide.run("packtrain rollback")
        guide.run("packtrain train")
        assert "base@40" in guide.run("packtrain list")
    after = Run(tmp_path / "runs/base").metrics()
    assert [each["iteration"] for each in after if each.get("skip_cause") == "data.skip"] == [44, 45, 46]
    assert [each["loss"] for each in after[:43]] == [each["loss"] for each in before[:43]]


@pytest.mark.soak
def test_a_mixture_of_experts_goes_on_at_another_expert_size(on_the_cluster, tmp_path):
    with Guide("mixture-of-experts", tmp_path, on_the_cluster) as guide:
        guide.run("packtrain train")
        guide.run("packtrain train")
        history = Run(tmp_path / "runs/moe").history()
        assert list(history["dp"]) == [2] * 100 + [3] * 100
        assert history["max_expert_load"][-20:].mean() < min(history["max_expert_load"][:20].mean(), 2)
        guide.run("packtrain report")
        guide.run("packtrain export")
        assert "parallel.expert=8" in guide.run("packtrain plan")


@pytest.mark.soak
def test_a_phase_extends_the_context_at_another_layout_and_the_run_replays(on_the_cluster, tmp_path):
    with Guide("long-context", tmp_path, on_the_cluster) as guide:
        log = guide.run("packtrain train")
        assert "the phase from iteration 21 needs new ranks" in log
        assert "rope_theta: the model's own before, 100000 now" in log
        run = Run(tmp_path / "runs/longer")
        shapes = [(each["seq_len"], each["dp"], each.get("cp")) for each in run.metrics()]
        assert (shapes, run.status()["faults"]) == ([(128, 2, None)] * 20 + [(1024, 1, 2)] * 5, 0)
        assert "come out again" in guide.run("packtrain verify")
        guide.run("packtrain export")
        assert "The longest sample that fits has" in guide.run("packtrain plan")
    config = json.loads((tmp_path / "longer-model/config.json").read_text())
    assert (config["rope_theta"], config["max_position_embeddings"]) == (100000, 1024)


@pytest.mark.hub
@pytest.mark.soak
def test_grpo_runs_and_replays_without_its_samplers(on_the_cluster, tmp_path):
    shutil.copy(ROOT / "recipes/tool_episodes.py", tmp_path)
    shrunk = {"iterations=30": "iterations=2", "iterations=20": "iterations=1"}
    with Guide("grpo", tmp_path, on_the_cluster, shrunk) as guide:
        assert "task held_out" in guide.run("packtrain train")
        assert "advantages" in guide.run("packtrain data show")
        assert "sampler 1" not in guide.run("packtrain train")
        guide.run("packtrain export")
        assert "reward:" in guide.run("python tool_episodes.py")
    first, again = (Run(tmp_path / "runs" / name).history() for name in ("smollm2-grpo", "again"))
    assert list(again["grad_norm"]) == pytest.approx(list(first["grad_norm"]), rel=1e-4)
    gaps = first["logprob_gap"] / first["entropy"]  # relative to the size of a sampled token's log-probability
    assert gaps[0] < 1e-4 < gaps[1]  # the second batch is a step old


@pytest.mark.hub
@pytest.mark.soak
def test_fine_tuning_on_images_runs_as_written(tmp_path):
    with Guide("images", tmp_path, with_this_python(dict(os.environ))) as guide:
        assert "64 x 64 pixels, 16 tokens⟩" in guide.run("packtrain data show")
        guide.run("packtrain train")
        guide.run("python")
        guide.run("packtrain export")
        assert guide.run("packtrain generate").strip() in CORNERS
