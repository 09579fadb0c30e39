from dataclasses import dataclass, field

import pytest

_EXPIRED_TOKEN = b"<Error><Code>ExpiredToken</Code><Message>Token expired.</Message></Error>"


@pytest.fixture(autouse=True)
def disable_retry_delay(monkeypatch):
    monkeypatch.setattr("ticrl.storage.filesystem._INITIAL_RETRY_DELAY_SECONDS", 0)


@pytest.fixture
def switch_machine(monkeypatch, tmp_path):
    return lambda name: monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / name))


@dataclass
class S3Traffic:
    requests: list[tuple[str, str]] = field(default_factory=list)
    """The method and path of each request."""
    failure_counts: dict[str, float] = field(default_factory=dict)
    """HTTP method -> how many further requests fail with an expired token."""


@pytest.fixture
def s3_traffic(s3_bucket, monkeypatch):
    """Record the requests to the mock S3 server, and inject errors."""
    from moto.server import DomainDispatcherApplication

    traffic, handle_request = S3Traffic(), DomainDispatcherApplication.__call__

    def intercept_request(application, environ, start_response):
        method = environ["REQUEST_METHOD"]
        traffic.requests.append((method, environ["PATH_INFO"]))
        if not traffic.failure_counts.get(method):
            return handle_request(application, environ, start_response)
        traffic.failure_counts[method] -= 1
        start_response("400 Bad Request", [("Content-Type", "application/xml")])
        return [] if method == "HEAD" else [_EXPIRED_TOKEN]

    monkeypatch.setattr(DomainDispatcherApplication, "__call__", intercept_request)
    return traffic
