"""Test `deploy` on Ray Serve, and the tutorial that ends with it. They share one Serve instance."""

import json
import shlex
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import pandas as pd
import psutil
import pytest
from ray import serve

import ticrl
from tests.clusters import run_ticrl, wait_until
from tests.docs.test_manual import DOCS, read_code_blocks
from tests.pipeline import build_flags
from tests.runtime.test_session import is_loopback, list_node_processes
from tests.serving.deployments import TOKEN, encode_pages, predict_rows, write_model
from ticrl.serving.deployment import Deployment
from ticrl.serving.deployment_config import TOKEN_VARIABLE


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def deployment(ray_cluster, model_path):
    with ticrl.deploy(model_path, port=0, token=TOKEN, cpus_per_replica=0.1) as deployment:
        yield deployment
    assert deployment.name not in serve.status().applications
    # The port is free again.
    socket.create_server(("127.0.0.1", urlsplit(deployment.url).port)).close()


@pytest.fixture
def client(deployment):
    headers = {"Authorization": f"Bearer {TOKEN}"}
    with httpx2.Client(
        base_url=deployment.url, headers=headers, timeout=300, trust_env=False
    ) as client:
        yield client


def find_replica(deployment):
    for process in list_node_processes():
        with suppress(psutil.NoSuchProcess):
            if " ".join(process.cmdline()).startswith(f"ray::ServeReplica:{deployment.name}:"):
                return process
    pytest.fail(f"{deployment.name} has no replica process.")


def test_every_socket_is_on_loopback(deployment):
    hosts = [deployment.url.removeprefix("http://").partition(":")[0]]
    for process in [psutil.Process(), *list_node_processes()]:
        with suppress(psutil.NoSuchProcess):
            hosts += [connection.laddr.ip for connection in process.net_connections()]
    assert find_replica(deployment).net_connections()
    assert [host for host in hosts if not is_loopback(host)] == []
    assert not serve.status().proxies


def test_rejections_reach_the_client(client):
    response = client.post("/predict", content=b"text")
    assert response.status_code == 415
    assert "unsupported format" in response.json()["detail"]
    assert client.post("/predict", headers={"Authorization": "Bearer wrong"}).status_code == 401


def test_answers_match_predict_when_the_replica_is_killed(deployment, client, model_path):
    contents = [encode_pages(1 + seed % 3, seed) for seed in range(48)]
    replica = find_replica(deployment)
    assert client.get("/health").json() == {"status": "ok", "replicas": 1}

    def post_file(index):
        response = client.post("/predict", content=contents[index])
        if index == 8:
            replica.kill()
        return response.json()

    with ThreadPoolExecutor(16) as executor:
        responses = list(executor.map(post_file, range(len(contents))))

    predictor = ticrl.Predictor.load(model_path)
    expected = [predict_rows(predictor, content) for content in contents]
    assert len({round(rows[0]["confidence"], 2) for rows in expected}) > 5
    for response, rows in zip(responses, expected, strict=True):
        assert response == {"predictions": [pytest.approx(row, abs=1e-3) for row in rows]}
    wait_until(lambda: not replica.is_running() and client.get("/health").status_code == 200)


@pytest.mark.usefixtures("deployment")
def test_tutorial_runs(scans, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    Path("scans").symlink_to(scans)
    Path("inbox").mkdir()
    shutil.copy(next(scans.glob("*/0*.jpg")), "inbox/scan.jpg")
    tutorial = DOCS / "tutorial.md"
    fit, audit, refit, deploy, curl = (
        shlex.split(code)[1:] for code in read_code_blocks(tutorial, "")
    )

    assert run_ticrl(*fit, *build_flags()) == 0
    assert run_ticrl(*audit, "--quality", "fast", "--set", "measurer.image_size=64") == 0
    assert Path("runs/audit/review.html").exists()
    # In place of the reviewer: a synthetic page's name ends with its true class.
    paths = pd.read_csv("runs/audit/audit.csv")["path"]
    corrections = pd.DataFrame({"path": paths, "label": paths.str.extract(r"\d-(\w+)\.jpg")[0]})
    corrections.dropna().to_csv("corrections.csv", index=False)
    assert run_ticrl(*refit, *build_flags()) == 0
    first, second = (pd.read_csv(f"runs/{name}/pages.csv") for name in ("first", "second"))
    assert (first["label"] != second["label"]).any()

    responses = []

    def send_curl_request(deployment):
        _, field, url = curl
        name, path = field.split("=@")
        url = deployment.url + url.removeprefix("http://127.0.0.1:8000")
        files = {name: Path(path).read_bytes()}
        responses.append(httpx2.post(url, files=files, timeout=300, trust_env=False).json())

    monkeypatch.setattr(Deployment, "wait", send_curl_request)
    assert run_ticrl(*deploy, "--port", 0, "--cpus-per-replica", 0.1) == 0
    (expected,) = predict_rows(ticrl.Predictor.load("runs/second"), "inbox/scan.jpg")
    assert responses == [{"predictions": [pytest.approx(expected, abs=1e-3)]}]
    (example,) = json.loads(*read_code_blocks(tutorial, "json"))["predictions"]
    assert example.keys() == expected.keys()
