"""Test the deployment's settings and HTTP interface, with the model in this process."""

import asyncio
import socket
import threading
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient
from ray.exceptions import RayError

import ticrl
from tests.clusters import run_ticrl
from tests.serving.deployments import TOKEN, encode_pages, predict_rows, write_model
from ticrl.errors import InputError
from ticrl.serving import deployment as deployment_module
from ticrl.serving.deployment_app import BackendError, create_app
from ticrl.serving.deployment_config import TOKEN_VARIABLE, DeploymentConfig
from ticrl.serving.deployment_replicas import ModelReplica, ReplicaPool, predict_uploads

SETTINGS = {
    "host": "127.0.0.1",
    "port": 0,
    "token": None,
    "replicas": 1,
    "max_batch_size": 4,
    "max_upload_mb": 0.1,
    "max_pages": 3,
    "timeout": 60,
}


@dataclass
class LocalBackend:
    predictor: ticrl.Predictor | None
    replica_count: int = 1

    async def predict_file(self, content):
        return predict_uploads(self.predictor, [content], SETTINGS["max_pages"])[0]

    def count_replicas(self):
        return self.replica_count


def create_client(backend, **settings):
    return TestClient(create_app(backend, DeploymentConfig(**SETTINGS | settings)))


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def predictor(model_path):
    return ticrl.Predictor.load(model_path)


@pytest.fixture
def client(predictor):
    return create_client(LocalBackend(predictor))


@pytest.fixture
def forbid_listening(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("opened a socket"))


@pytest.mark.parametrize(
    "options", [{}, {"top_k": 2}, {"per_file": True}, {"min_confidence": 0.999}], ids=str
)
def test_body_and_form_return_the_rows_of_predict(model_path, options):
    predictor, content = ticrl.Predictor.load(model_path, **options), encode_pages(3)
    client, expected = create_client(LocalBackend(predictor)), predict_rows(predictor, content)
    assert len(expected) == (1 if options.get("per_file") else 3)
    for request in ({"content": content}, {"files": {"file": content}}):
        assert client.post("/predict", **request).json() == {"predictions": expected}


@pytest.mark.parametrize(
    ("request_arguments", "status", "cause"),
    [
        ({"content": b""}, 400, "empty file"),
        ({"content": b"text"}, 415, "unsupported format"),
        ({"content": b"PK\x03\x04"}, 415, "ZIP"),
        ({"content": encode_pages(1, file_format="JPEG")[:900]}, 422, "damaged or cut-off JPEG"),
        ({"content": encode_pages(4)}, 413, "4 is over the limit of 3 pages"),
        ({"content": bytes(100_001)}, 413, "limit of 0.1 MB"),
        ({"content": iter([bytes(60_000)] * 2)}, 413, "limit of 0.1 MB"),
        ({"files": {"file": bytes(100_001)}}, 413, "limit of 0.1 MB"),
        ({"files": {"file": (None, "scan.jpg")}}, 400, "no file"),
        ({"files": {"first": b"1", "second": b"2"}}, 400, "Too many files"),
        ({"content": b"x", "headers": {"content-type": "multipart/form-data"}}, 400, "boundary"),
        (
            {"content": b"x" * 9, "headers": {"content-type": "multipart/form-data; boundary=b"}},
            400,
            "form",
        ),
    ],
)
def test_bad_upload_names_its_cause(client, request_arguments, status, cause):
    response = client.post("/predict", **request_arguments)
    assert response.status_code == status
    assert cause in response.json()["detail"]


def test_path_in_the_body_is_not_read(client, tmp_path):
    (path := tmp_path / "scan.tif").write_bytes(encode_pages(1))
    assert client.post("/predict", content=str(path)).status_code == 415


def test_rejected_files_do_not_shift_the_results_of_a_batch(predictor):
    truncated = encode_pages(1, file_format="PNG")[:900]
    contents = [b"", encode_pages(1), encode_pages(4), truncated, encode_pages(2, seed=1)]
    results = predict_uploads(predictor, contents, max_pages=3)
    assert [isinstance(result, InputError) for result in results] == [1, 0, 1, 1, 0]
    for index in (1, 4):
        expected = predict_rows(predictor, contents[index])
        assert results[index] == [pytest.approx(row, abs=1e-3) for row in expected]


def test_failed_batch_is_repeated_for_each_file(predictor):
    async def fail_batch(_):
        raise RuntimeError("Another file of the batch failed.")

    replica = SimpleNamespace(_predict_batch=fail_batch, _predictor=predictor, _max_pages=3)
    result = asyncio.run(ModelReplica.predict_file(replica, encode_pages(2)))
    assert result == predict_rows(predictor, encode_pages(2))


def test_file_that_kills_replicas_does_not_fail_its_batch():
    batches = [[]]

    async def predict_in_batch(content):
        (batch := batches[-1]).append(content)
        for _ in range(5):
            await asyncio.sleep(0)
        if batch is batches[-1]:
            batches.append([])
        if b"fatal" in batch:
            raise RayError
        return content

    async def send_requests():
        pool = ReplicaPool("name", SimpleNamespace(remote=predict_in_batch))
        requests = map(pool.predict_file, [b"first", b"fatal", b"last"])
        return await asyncio.gather(*requests, return_exceptions=True)

    first, error, last = asyncio.run(send_requests())
    assert (first, type(error), last) == (b"first", BackendError, b"last")


def test_stop_from_another_thread_deletes_replicas_before_disconnecting(monkeypatch):
    events, is_deleting, is_disconnected = [], threading.Event(), threading.Event()

    @contextmanager
    def start_replicas(*_):
        yield LocalBackend(None)
        is_deleting.set()
        is_disconnected.wait(timeout=0.3)
        events.append("deleted")

    class RecordingContext(nullcontext):
        def __exit__(self, *_):
            events.append("disconnected")
            is_disconnected.set()

    monkeypatch.setattr(deployment_module, "start_replicas", start_replicas)
    monkeypatch.setattr(deployment_module, "_plan_replicas", lambda *_: None)
    config = DeploymentConfig(**SETTINGS)
    with deployment_module.Deployment(None, config, RecordingContext()) as deployment:
        threading.Thread(target=deployment.stop).start()
        deployment.wait()
        assert is_deleting.wait(timeout=60)
    assert events == ["deleted", "disconnected"]


@pytest.mark.parametrize(
    ("authorization", "status"),
    [(b"", 401), (b"Bearer wrong", 401), (b"Bearer \xe9", 401), (f"Bearer {TOKEN}".encode(), 200)],
)
def test_predict_requires_the_token(predictor, authorization, status):
    client = create_client(LocalBackend(predictor), token=TOKEN)
    headers = {"Authorization": authorization}
    assert client.post("/predict", content=encode_pages(1), headers=headers).status_code == status


def test_health_and_documentation_need_no_token():
    backend = LocalBackend(None, replica_count=2)
    client = create_client(backend, token=TOKEN)
    assert client.get("/health").json() == {"status": "ok", "replicas": 2}
    assert "/openapi.json" in client.get("/docs").text
    operation = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    assert "multipart/form-data" in operation["requestBody"]["content"]
    assert operation["security"]
    backend.replica_count = 0
    assert client.get("/health").status_code == 503


@pytest.mark.parametrize(("delay", "cause"), [(0, "replica died"), (60, "No result after 0.2 s")])
def test_backend_failure_is_a_503(delay, cause):
    class FailingBackend(LocalBackend):
        async def predict_file(self, content):
            await asyncio.sleep(delay)
            raise BackendError("A replica died.")

    response = create_client(FailingBackend(None), timeout=0.2).post("/predict", content=b"1")
    assert response.status_code == 503
    assert cause in response.json()["detail"]


@pytest.mark.usefixtures("forbid_listening")
@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_other_address_is_refused_without_a_token(model_path, host, capsys):
    assert run_ticrl("deploy", model_path, "--host", host) == 2
    assert f"requires a token. Set {TOKEN_VARIABLE}" in capsys.readouterr().err
    assert not DeploymentConfig(**SETTINGS | {"host": host, "token": TOKEN}).is_loopback


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2", "::1"])
def test_loopback_needs_no_token(host):
    assert DeploymentConfig(**SETTINGS | {"host": host}).is_loopback


@pytest.mark.usefixtures("forbid_listening")
@pytest.mark.parametrize(
    "setting", [{"host": ""}, {"port": 70000}, {"replicas": 0}, {"max_pages": 0}], ids=str
)
def test_invalid_setting_is_named(model_path, setting):
    with pytest.raises(InputError, match=f"{next(iter(setting))} = "):
        ticrl.deploy(model_path, **setting)


@pytest.mark.usefixtures("forbid_listening")
def test_short_token_is_refused_and_not_printed(model_path, monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "hunter2")
    with pytest.raises(InputError, match="at least 16") as error:
        ticrl.deploy(model_path)
    assert "hunter2" not in str(error.value)


def test_port_in_use_is_an_input_error(model_path):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        pytest.raises(InputError, match="already in use"),
    ):
        ticrl.deploy(model_path, port=listener.getsockname()[1])
