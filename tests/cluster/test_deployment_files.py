"""Static checks of the deployment files in cluster/."""

import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import kubernetes_validate
import pytest
import ray
from ray.autoscaler._private.util import prepare_config, validate_config
from ruamel.yaml import YAML

from ticrl.cli import app
from ticrl.models.hub import DEFAULT_ENCODER, DEFAULT_MODEL

ROOT = Path(__file__).parents[2]
RAY_SERIES = ray.__version__.rpartition(".")[0]
DOCKERFILE = (ROOT / "cluster/Dockerfile").read_text()


def read_yaml(name):
    return YAML(typ="safe").load(ROOT / "cluster" / name)


def test_launcher_config_is_valid_and_binds_dashboard_to_loopback():
    config = prepare_config(read_yaml("launcher-aws.yaml"))
    validate_config(config)
    assert config["auth_mode"] == "token"
    assert re.findall(r"--dashboard-host=(\S+)", str(config)) == ["127.0.0.1"]
    assert not any("pip install" in command for command in config["head_setup_commands"])
    node_types = config["available_node_types"].values()
    assert {"GPU" in node["resources"] for node in node_types if node["max_workers"]} == {
        True,
        False,
    }


@pytest.mark.parametrize("key", ["head_start_ray_commands", "worker_start_ray_commands"])
def test_launcher_starts_ray_without_thread_limit(key):
    (command,) = (line for line in read_yaml("launcher-aws.yaml")[key] if "ray start" in line)
    assert command.startswith("unset OMP_NUM_THREADS;")


def test_launcher_nodes_have_least_privilege_instance_profiles():
    launcher, template = read_yaml("launcher-aws.yaml"), read_yaml("launcher-aws-iam.yaml")
    resources = {name: entry["Properties"] for name, entry in template["Resources"].items()}
    for name, node_type in launcher["available_node_types"].items():
        prefix = "Head" if name == launcher["head_node_type"] else "Worker"
        profile = resources[f"{prefix}Profile"]
        assert node_type["node_config"]["IamInstanceProfile"] == {
            "Name": profile["InstanceProfileName"]
        }
        assert profile["Roles"] == [{"Ref": f"{prefix}Role"}]
        assert resources[f"{prefix}Role"]["ManagedPolicyArns"] == [{"Ref": "BucketPolicy"}]
    assert template["Parameters"]["ClusterName"]["Default"] == launcher["cluster_name"]
    assert "Policies" not in resources["WorkerRole"]
    for statement in resources["BucketPolicy"]["PolicyDocument"]["Statement"]:
        assert "${Bucket}" in statement["Resource"]["Fn::Sub"]
    for statement in resources["HeadRole"]["Policies"][0]["PolicyDocument"]["Statement"]:
        assert "*" not in "".join(statement["Action"])
        if statement.get("Resource") == "*" and "Condition" not in statement:
            assert all(action.startswith("ec2:Describe") for action in statement["Action"])


@pytest.mark.parametrize("name", ["raycluster.yaml", "rayjob.yaml"])
def test_kuberay_config_has_valid_pods_token_auth_and_no_public_service(name):
    spec = read_yaml(name)["spec"]
    cluster = spec.get("rayClusterSpec", spec)
    head = cluster["headGroupSpec"]
    for group in (head, *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.34", strict=True)
        assert pod["spec"]["securityContext"]["fsGroup"] == 100
    assert cluster["authOptions"] == {"mode": "token"}
    assert (head["serviceType"], head["enableIngress"]) == ("ClusterIP", False)
    assert cluster["rayVersion"].startswith(f"{RAY_SERIES}.")


def test_rayjob_entrypoint_parses_and_uses_all_cpus():
    spec = read_yaml("rayjob.yaml")["spec"]
    tokens = shlex.split(spec["entrypoint"])
    worker_pod = spec["rayClusterSpec"]["workerGroupSpecs"][0]["template"]["spec"]
    cpu_limit = worker_pod["containers"][0]["resources"]["limits"]["cpu"]
    assert tokens[:3] == ["env", f"OMP_NUM_THREADS={cpu_limit}", "ticrl"]
    command, *_ = app.parse_args(tokens[3:], exit_on_error=False)
    assert command.__name__ == "run_pipeline"


def test_dockerfile_matches_ray_version_and_dockerignore():
    allowed_paths = re.findall(
        r"^!(.*)", (ROOT / "cluster/Dockerfile.dockerignore").read_text(), re.M
    )
    copied_paths = " ".join(re.findall(r"^COPY --\S+ (.*) \S+$", DOCKERFILE, re.M)).split()
    assert f"\nFROM rayproject/ray:{RAY_SERIES}." in DOCKERFILE
    assert copied_paths == allowed_paths and all((ROOT / name).exists() for name in copied_paths)


def test_image_has_every_runtime_extra_tesseract_and_default_weights():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = re.search(r"pip install .*/source\[(.*?)\]", DOCKERFILE)[1].split(",")
    assert set(extras) == project["optional-dependencies"].keys() - {"bench", "dev"}
    assert re.search(r"apt-get install .*tesseract-ocr", DOCKERFILE)
    fetch_arguments = re.search(r"^RUN ticrl (cache fetch.*)", DOCKERFILE, re.M)[1].split()
    _, bound, _ = app.parse_args(fetch_arguments, exit_on_error=False)
    assert {DEFAULT_ENCODER, DEFAULT_MODEL} <= set(bound.args)


@pytest.mark.slow
def test_wheel_builds_from_files_that_dockerfile_copies(tmp_path):
    for sources, destination in re.findall(r"^COPY --\S+ (.*) /(\S+)$", DOCKERFILE, re.M):
        (tmp_path / destination).mkdir(parents=True, exist_ok=True)
        for source in (ROOT / name for name in sources.split()):
            if source.is_dir():
                shutil.copytree(source, tmp_path / destination, dirs_exist_ok=True)
            else:
                shutil.copy(source, tmp_path / destination)
    project_directory = tmp_path / re.search(r'pip install .*"/(\S+)\[', DOCKERFILE)[1]
    pip = [sys.executable, "-m", "pip"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, project_directory], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        expected = {"ticrl/tune_jobs/quick.yaml", "ticrl/curriculum/policy.safetensors"}
        assert expected <= set(wheel.namelist())
