"""The guard against sending the token over plain HTTP."""

import socket
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tests.clusters import run_ticrl
from ticrl.cluster import jobs
from ticrl.errors import InputError


@pytest.fixture
def disable_network(monkeypatch):
    def fail_test(*_, **__):
        pytest.fail("unexpected client, connection or name lookup")

    monkeypatch.setattr(jobs, "_TimeoutClient", fail_test)
    for name in ("getaddrinfo", "gethostbyname", "socket"):
        monkeypatch.setattr(socket, name, fail_test)


@pytest.mark.usefixtures("disable_network")
@pytest.mark.parametrize(
    "host",
    [
        "head.invalid:8265",
        "192.0.2.1",
        "[2001:db8::1]:8265",
        "127.0.0.1.head.invalid",
        "localhost.head.invalid",
        "localhost:password@head.invalid",
    ],
)
def test_plain_http_to_other_host_requires_allow_http(host):
    with pytest.raises(InputError, match=r"unencrypted.*--allow-http") as exc_info:
        jobs.validate_dashboard_url(f"http://{host}")
    assert "password" not in str(exc_info.value)
    jobs.validate_dashboard_url(f"http://{host}", allow_http=True)
    jobs.validate_dashboard_url(f"https://{host}")


@pytest.mark.usefixtures("disable_network")
@pytest.mark.parametrize("url", ["http://", "http://[::1", "http://head.invalid\\@127.0.0.1"])
def test_malformed_url_is_rejected(url):
    with pytest.raises(InputError, match="must be the dashboard's URL"):
        jobs.validate_dashboard_url(url, allow_http=True)


@pytest.mark.usefixtures("disable_network")
@pytest.mark.parametrize("host", ["127.0.0.1:8265", "127.0.0.2", "LOCALHOST:8265/", "[::1]:8265"])
def test_plain_http_to_loopback_is_accepted(host):
    assert jobs.validate_dashboard_url(f"http://{host}") is None


@pytest.mark.usefixtures("disable_network")
@pytest.mark.parametrize("command", [["list"], ["follow", "job"], ["stop", "job"], ["doctor"]])
def test_each_command_refuses_before_connecting(command, capsys):
    assert run_ticrl("submit", *command, "--address", "http://head.invalid:8265") == 2
    assert "--allow-http" in capsys.readouterr().err


def test_allow_http_flag_reaches_guard(monkeypatch, capsys):
    def report_option(url, *, allow_http):
        raise InputError(f"allow_http={allow_http}")

    monkeypatch.setattr(jobs, "validate_dashboard_url", report_option)
    assert run_ticrl("submit", "list", "--address", "unused", "--allow-http") == 2
    assert "allow_http=True" in capsys.readouterr().err


def test_loopback_request_bypasses_http_proxy(monkeypatch):
    class RecordingHandler(SimpleHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_error(404)

    paths = []
    with HTTPServer(("127.0.0.1", 0), RecordingHandler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.handle_request, daemon=True).start()
        for name, value in {"http_proxy": url, "no_proxy": "", "NO_PROXY": ""}.items():
            monkeypatch.setenv(name, value)
        # Without `__init__`, which needs a token.
        client = object.__new__(jobs._TimeoutClient)
        vars(client).update(
            _address=url, _server_ray_version=None, _cookies=None, _headers={}, _verify=True
        )
        client._do_request("GET", "/api/version")
    # A request to a proxy has an absolute URL.
    assert paths == ["/api/version"]
