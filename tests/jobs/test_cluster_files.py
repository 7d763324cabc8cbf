"""What goes with a job, and the files for running clusters."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from packtrain import InputError, Recipe
from packtrain.jobs import shipping
from packtrain.node.rescuer import __file__ as RESCUER
from packtrain.recipe.paths import shipped_recipes
from packtrain.storage.location import Location
from packtrain.text.credentials import redact
from packtrain.tools import data
from tests.support.cluster import eventually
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
    name, *overrides, restarts = shlex.split(spec["entrypoint"])[2:]
    assert restarts == "--restarts=10"
    parallel = Recipe.load(name, overrides).parallel
    gpus = int(workers["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"])
    assert parallel.device_range[1] == gpus * workers["maxReplicas"]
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


@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_worker_pod_passes_sigterm_on_to_ray_and_outlasts_its_rescuer(is_deleted, tmp_path):
    (workers,) = yaml.safe_load((JOBS / "kuberay.yaml").read_text())["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    (container,) = workers["template"]["spec"]["containers"]
    assert workers["template"]["metadata"]["annotations"] == {"ray.io/overwrite-container-cmd": "true"}
    (tmp_path / "ray").write_text("trap 'exit 3' TERM; touch up; until [ -e headless ]; do sleep 0.02; done; exit 1")
    # The rescuers of other tests' runs are on this machine too, so the script sees only this one.
    script = container["args"][0].replace("/proc/[0-9]*/cmdline", f"$(cat {tmp_path}/processes)")
    rescuer = subprocess.Popen(["bash", "-c", "read", RESCUER], stdin=subprocess.PIPE)
    (tmp_path / "processes").write_text(f"/proc/{rescuer.pid}/cmdline")
    variables = os.environ | {"KUBERAY_GEN_RAY_START_CMD": "bash ray --block"}
    with rescuer, subprocess.Popen([*container["command"], script], env=variables, cwd=tmp_path) as pod:
        eventually((tmp_path / "up").exists, "start of Ray")
        pod.terminate() if is_deleted else (tmp_path / "headless").touch()
        with pytest.raises(subprocess.TimeoutExpired):
            pod.wait(0.3)
        rescuer.communicate()
        assert pod.wait(30) == (3 if is_deleted else 1)


def test_a_new_head_on_aws_resumes_the_run_that_the_header_submits(packtrain):
    text = (JOBS / "cluster.yaml").read_text()
    (folder,) = re.findall(r"packtrain resume (\S+)", yaml.safe_load(text)["head_start_ray_commands"][-1])
    assert f"run.dir={folder}/" in text
    assert packtrain("resume", "not-yet") == (0, "no run was resumed\n", "")
