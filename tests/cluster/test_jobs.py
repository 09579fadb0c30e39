import json
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
from ray.job_submission import JobStatus

import ticrl
from tests.clusters import run_ticrl, start_loopback_cluster
from tests.policies import create_random_policy, write_policy
from ticrl.cluster import jobs
from ticrl.parallel import get_cpu_count

# A command that only the submitter's copy of the package has.
EXTRA_COMMAND = """
@app.command
def describe(*tokens: str, config: str = "", wait: bool = False, code: int = 0) -> None:
    import json, os, pathlib, time, ray
    from ticrl.runtime.nodes import list_running_nodes
    from ticrl.runtime.session import ray_session

    if wait:
        print("waiting")
        time.sleep(600)
    with ray_session():
        worker = ray.remote(resources={"node1": 1})(lambda: __import__("ticrl.cli").cli.__file__)
        output = json.dumps({
            "tokens": tokens,
            "config": config and pathlib.Path(config).read_text(),
            "directory": os.getcwd(),
            "cache": os.environ["TICRL_CACHE"],
            "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "pool_gpus": sum(node.gpus for node in list_running_nodes()),
            "threads": os.environ["OMP_NUM_THREADS"],
            "worker_secret": ray.get(ray.remote(lambda: os.environ.get("SECRET")).remote()),
            "worker_code": "def describe" in open(ray.get(worker.remote())).read(),
        })
    # Encoded, because the Jobs API shows the end of a failed job's log.
    print("output:", output.encode().hex())
    sys.exit(code)
"""


@pytest.fixture(scope="module")
def cluster():
    with start_loopback_cluster((1, 1), gpus=(0, 1), jobs_api=True) as running:
        yield running


@pytest.fixture(scope="module")
def client_directory(tmp_path_factory):
    """The submitter's working directory, with a modified and git-ignored copy of the package."""
    directory = tmp_path_factory.mktemp("client_directory")
    shutil.copytree(Path(ticrl.__file__).parent, directory / "ticrl")
    with (directory / "ticrl/cli/__init__.py").open("a") as file:
        file.write(EXTRA_COMMAND)
    (directory / "ticrl/.gitignore").write_text("*")
    return directory


@pytest.fixture
def run_submit(cluster, client_directory):
    def run(*arguments, **environment):
        subcommand = list(arguments[:1]) if arguments[0] in ("list", "follow", "stop") else []
        rest = arguments[len(subcommand) :]
        tokens = ["submit", *subcommand, "--address", cluster.jobs_url, *rest]
        return cluster.run_cli(*tokens, cwd=client_directory, **environment)

    return run


def read_api(cluster, endpoint):
    response = requests.get(
        f"{cluster.jobs_url}/api/{endpoint}",
        headers={"Authorization": f"Bearer {cluster.token}"},
        proxies={"http": ""},
        timeout=60,
    )
    response.raise_for_status()
    return response.text


def parse_json_output(run):
    return json.loads(bytes.fromhex(run.stdout.partition("output: ")[2]))


@pytest.mark.slow
def test_job_receives_package_config_and_verbatim_arguments(run_submit, client_directory, cluster):
    (client_directory / "my config.yaml").write_text("epochs: 3")
    tokens = ["$(touch made); `id`", 'it\'s "é" ${HOME}', "s3://key:abc123@bucket/data"]
    command = ["ticrl", "describe", *tokens, "--config=my config.yaml", "--code", "3"]

    run = run_submit(
        *("--env", "TICRL_CACHE=/a=b", "--env", "SECRET", "--", *command),
        RAY_ADDRESS=cluster.address,
        SECRET="abc123-value",
    )

    assert (run.returncode, run.stderr) == (3, "")
    actual = parse_json_output(run)
    assert (actual["tokens"], actual["config"], actual["cache"]) == (tokens, "epochs: 3", "/a=b")
    assert (actual["directory"], actual["worker_code"], actual["pool_gpus"]) == (
        str(client_directory),
        True,
        1,
    )
    listed = run_submit("list").stdout
    assert "failed" in listed and "s3://bucket/data" in listed and "abc123" not in listed
    assert (actual["threads"], actual["worker_secret"]) == (str(get_cpu_count()), "abc123-value")
    for endpoint in ("jobs/", "v0/jobs", "v0/actors?detail=1", "v0/runtime_envs?detail=1"):
        assert "abc123" not in read_api(cluster, endpoint), endpoint


@pytest.mark.slow
def test_jobs_api_omits_credentials_in_driver_command(cluster):
    driver = "from ticrl.runtime.session import ray_session\nwith ray_session(%r): pass"
    run = cluster.run_python("-c", driver % cluster.address, "s3://key:xyz789@bucket/direct")
    assert run.returncode == 0, run.stderr
    job_list = read_api(cluster, "jobs/")
    assert "s3://bucket/direct" in job_list and "xyz789" not in job_list


@pytest.mark.slow
def test_driver_gpu_is_excluded_from_worker_pool(run_submit):
    run = run_submit("--gpus", "1", "--env", "OMP_NUM_THREADS=7", "--", "describe")
    assert (run.returncode, parse_json_output(run)["threads"]) == (0, "7")
    assert (parse_json_output(run)["gpus"], parse_json_output(run)["pool_gpus"]) == ("0", 0)

    refused = run_submit("--gpus", "2", "--", "describe")
    assert refused.returncode == 2
    assert refused.stderr == "ticrl: --gpus is 2, but the maximum on any node is 1.\n"


@pytest.mark.slow
def test_detached_job_survives_interrupted_follow_and_can_be_stopped(run_submit, cluster):
    job = run_submit("--detach", "--", "describe", "--wait").stdout.strip()
    enable_sigint = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [
        sys.executable,
        "-c",
        f"{enable_sigint}; import ticrl.__main__",
        "submit",
        "follow",
        job,
    ]
    with subprocess.Popen(
        [*command, "--address", cluster.jobs_url],
        env=cluster.build_environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as follower:
        assert "waiting\n" in follower.stdout
        follower.send_signal(signal.SIGINT)
        assert follower.wait(60) == 130
        assert f"ticrl submit stop {job}" in follower.stderr.read()

    assert f"{job}  running    describe --wait" in run_submit("list").stdout
    assert run_submit("stop", job).stdout == f"{job}  stopped\n"
    followed = run_submit("follow", job)
    assert (followed.returncode, followed.stderr) == (1, f"Job {job} was stopped.\n")
    assert followed.stdout.count("waiting") == 1


@pytest.mark.slow
def test_submitted_server_receives_policy_and_outlives_job(run_submit, cluster, client_directory):
    write_policy(client_directory / "policy.safetensors", 5)
    assert run_submit("--", "serve", "policy.safetensors").returncode == 0
    status = cluster.run_cli("serve", "status", "--address", cluster.address)
    assert json.loads(status.stdout)["policy"] == create_random_policy(5).digest


@pytest.mark.slow
def test_missing_data_path_is_named_in_error(run_submit, tmp_path):
    run = run_submit("--", "score", tmp_path / "absent")
    assert run.returncode == 2
    assert run.stdout.splitlines()[-1].startswith("ticrl: ")
    assert str(tmp_path / "absent") in run.stdout and "Traceback" not in run.stdout


@pytest.mark.slow
def test_invalid_token_job_id_or_port_gives_one_line_error(run_submit, cluster):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        closed_url = "http://{}:{}".format(*closed.getsockname())
        runs = {
            "requires the cluster's token": run_submit("list", RAY_AUTH_TOKEN="wrong"),
            "There is no job ../nothing": run_submit("stop", "../nothing"),
            "No Ray Jobs API responds": cluster.run_cli("submit", "list", "--address", closed_url),
        }
    for message, run in runs.items():
        assert (run.returncode, run.stderr.count("\n")) == (2, 1)
        assert message in run.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--", "doctor"], "must be the dashboard's URL"),
        (["--", "docter"], "one of these commands"),
        ([], "one of these commands"),
        (["--env", "TICRL_UNSET_VARIABLE", "--", "doctor"], "NAME=VALUE"),
    ],
)
def test_invalid_arguments_are_rejected_before_connecting(arguments, message, capsys):
    assert run_ticrl("submit", "--address", "not-a-url", *arguments) == 2
    assert message in capsys.readouterr().err


def test_log_stream_reconnects_without_duplicate_or_missing_output(capsys):
    class MockClient:
        connection_count = 0

        def list_jobs(self):
            return [SimpleNamespace(submission_id="job")]

        def get_job_status(self, job):
            return JobStatus.SUCCEEDED if self.connection_count else JobStatus.RUNNING

        def get_job_info(self, job):
            return SimpleNamespace(status=JobStatus.SUCCEEDED, driver_exit_code=0)

        async def tail_job_logs(self, job):
            self.connection_count += 1
            yield "one\n" if self.connection_count == 1 else "one\ntwo\n"
            if self.connection_count == 1:
                raise RuntimeError("WebSocket connection closed unexpectedly")

    assert jobs.follow_job(MockClient(), "job") == 0
    assert capsys.readouterr().out == "one\ntwo\n"
