"""What goes with a job, and the files for running clusters."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from packtrain import InputError, Recipe
from packtrain.jobs import shipping
from packtrain.recipe.paths import shipped_recipes
from packtrain.storage.location import Location
from packtrain.text.credentials import redact
from packtrain.tools import data
from tests.support.installs import ROOT

JOBS = ROOT / "recipes/jobs"


@pytest.fixture
def job_folder(tmp_path, monkeypatch):
    folder = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_1"
    folder.mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    return folder


@pytest.mark.parametrize("name", shipped_recipes())
def test_each_headers_job_command_finds_its_recipe_and_a_lasting_folder(name, job_folder, tmp_path):
    (header,) = re.findall(r"(?m)^#   (ray job submit .*)", (ROOT / f"recipes/{name}.yaml").read_text())
    words = shlex.split(header)
    environment = yaml.safe_load((ROOT / words[words.index("--runtime-env") + 1]).read_text())
    assert all((ROOT / module / "__init__.py").exists() for module in environment["py_modules"])
    shutil.copytree(ROOT / environment["working_dir"], job_folder, dirs_exist_ok=True)
    recipe, *overrides = words[words.index("train") + 1 :]
    assert recipe == name
    assert Recipe.load(recipe, overrides).run.dir in (f"/shared/{name}", f"{tmp_path}/packtrain/runs/{name}")


def test_even_an_absolute_run_folder_stays_out_of_the_jobs_own(job_folder, tmp_path):
    assert Recipe.load("quickstart", {"run.dir": job_folder / "a/b"}).run.dir == f"{tmp_path}/packtrain/a/b"


def test_shipped_files_and_datasets_give_the_same_samples(make_recipe, odd_llama, job_folder, tmp_path):
    import datasets

    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "same name.jsonl").write_text("".join(f'{{"text": "{name} {n}"}}\n' for n in range(40)))
    sources = [f"{tmp_path}/[ab]/*.jsonl", datasets.Dataset.from_dict({"text": [f"row {n}" for n in range(40)]})]
    recipe = make_recipe(data__sources=sources, model={"source": odd_llama, "tokenizer": "bytes"}).anchored()
    expected = data.whole_batch(*data.global_batch(recipe, 2)).input_ids
    shipping.pack(recipe, job_folder)
    for name in ("a", "b"):
        shutil.rmtree(tmp_path / name)
    there = Recipe.load(shipping.RECIPE)
    assert (data.whole_batch(*data.global_batch(there, 2)).input_ids == expected).all()
    assert (Path(there.model.source).parent, there.run.dir) == (job_folder, recipe.run.dir)


def test_data_past_the_limit_stays_where_it_is(make_recipe, corpus, job_folder, monkeypatch):
    monkeypatch.setattr(shipping, "LIMIT", 100)
    with pytest.warns(UserWarning, match="must find it at the same path"):
        shipping.pack(make_recipe(), job_folder)
    assert Recipe.load(shipping.RECIPE).data.sources[0].path == str(corpus)
    with pytest.raises(InputError, match=r"typo\.jsonl matches no file"):
        shipping.pack(make_recipe(data__sources="typo.jsonl"), job_folder)


def test_credentials_are_kept_out_of_messages_and_uris(monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "0123456789abcdef")
    said = "bad 0123456789abcdef at https://me:pass@host/a?X-Amz-Signature=beef&region=x, token/sec : 5"
    assert redact(said) == "bad *** at https://***@host/a?X-Amz-Signature=***&region=x, token/sec : 5"
    with pytest.raises(InputError, match="holds credentials"):
        Location.of("s3://bucket/run?secret_key=beef")


def test_the_launcher_file_fits_rays_schema():
    import jsonschema
    import ray

    schema = json.loads((Path(ray.__file__).parent / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(yaml.safe_load((JOBS / "cluster.yaml").read_text()), schema)


def test_the_rayjobs_pods_fit_kubernetes_schema_and_its_command_fits_them():
    import kubernetes_validate
    import ray

    spec = yaml.safe_load((JOBS / "kuberay.yaml").read_text())["spec"]
    cluster = spec["rayClusterSpec"]
    (workers,) = cluster["workerGroupSpecs"]
    for template in (spec["submitterPodTemplate"], cluster["headGroupSpec"]["template"], workers["template"]):
        kubernetes_validate.validate({"apiVersion": "v1", "kind": "Pod", **template}, "1.33", strict=True)
    name, *overrides = shlex.split(spec["entrypoint"])[2:]
    parallel = Recipe.load(name, overrides).parallel
    gpus = int(workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert parallel.tensor * parallel.replicas[1] == gpus * workers["maxReplicas"]
    assert cluster["rayVersion"].split(".")[:2] == ray.__version__.split(".")[:2]


def test_the_rayjob_has_what_kuberay_and_a_drain_need():
    text = (JOBS / "kuberay.yaml").read_text()
    spec = yaml.safe_load(text)["spec"]
    cluster = spec["rayClusterSpec"]
    head, workers = (group["template"]["spec"] for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]))
    assert cluster["authOptions"]["mode"] == "token"
    assert f"secret generic {cluster['authOptions']['secretName']} --from-literal=auth_token=" in text
    assert spec["submitterPodTemplate"]["spec"]["nodeSelector"] == head["nodeSelector"] != workers["nodeSelector"]
    assert "train.device=cuda" in spec["entrypoint"]  # KubeRay's autoscaler does not tell what it can add
    for pod in (head, workers):
        variables = {each["name"]: each["value"] for each in pod["containers"][0]["env"]}
        assert 30 < int(variables["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]) < pod["terminationGracePeriodSeconds"]
        assert f"create serviceaccount {pod['serviceAccountName']}" in text
    assert "vpc.amazonaws.com/efa" in workers["containers"][0]["resources"]["limits"]


def test_the_launchers_nodes_have_profiles_gpus_and_efa_and_no_watcher_unasked():
    from ray.autoscaler._private.aws.config import _configure_from_network_interfaces

    config = _configure_from_network_interfaces(yaml.safe_load((JOBS / "cluster.yaml").read_text()))
    head, workers = (kind["node_config"] for kind in config["available_node_types"].values())
    assert head["IamInstanceProfile"] != workers["IamInstanceProfile"]
    assert set(head["SecurityGroupIds"]) == set(workers["SecurityGroupIds"])
    assert {"--gpus all", "--device /dev/infiniband"} <= set(config["docker"]["worker_run_options"])
    assert "watch-spot" not in str(config)


def test_the_dockerfile_copies_all_that_a_build_needs():
    lines = re.findall(r"(?m)^COPY (.*) \S+$", (JOBS / "Dockerfile").read_text())
    copied = {name for line in lines for name in line.split()}
    assert all((ROOT / name).exists() for name in copied)
    assert copied >= {"pyproject.toml", "constraints.txt", "README.md", "platform", "models", "recipes"}


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool on the PATH")
def test_each_alert_fires_for_its_trouble_and_not_otherwise(tmp_path):
    rules = ROOT / "recipes/monitoring/alerts.yaml"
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
    check = {
        "expr": 'count by (run, alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "20m",
        "exp_samples": [{"labels": f'{{run="{r}",alertname="Packtrain{a}"}}', "value": 1} for r, a in firing.items()],
    }
    inputs = [{"series": f"ray_packtrain_{name}", "values": values} for name, values in series.items()]
    test = {
        "rule_files": [str(rules)],
        "tests": [{"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}],
    }
    (tmp_path / "test.yaml").write_text(yaml.safe_dump(test))
    for arguments in (["check", "rules", rules], ["test", "rules", tmp_path / "test.yaml"]):
        done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
