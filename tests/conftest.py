"""Fixtures that all test packages share."""

import huggingface_hub.constants
import pytest

import ticrl
from tests.pipeline import TINY_SETTINGS
from tests.s3 import build_s3_environment, create_bucket, start_s3_server
from ticrl.runtime.session import disable_auto_init, ray_session

# A test that omits `ray_cluster` must fail instead of starting Ray without authentication.
disable_auto_init()


def pytest_itemcollected(item):
    """Mark each test that depends on `ray_cluster`, directly or indirectly, as slow."""
    if "ray_cluster" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Point `TICRL_CACHE` at a temporary directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TICRL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("TUNE_DISABLE_AUTO_INIT", "1")
        yield


@pytest.fixture(scope="session")
def ray_cluster(private_cache):
    """One local Ray instance for all tests. Its workers keep the environment of its start."""
    with ray_session():
        yield


@pytest.fixture(scope="session")
def s3_server():
    """The endpoint of a mock S3 server on the loopback interface."""
    with start_s3_server() as endpoint:
        yield endpoint


@pytest.fixture
def s3_bucket(s3_server, monkeypatch, tmp_path):
    """The URI of a new bucket. The environment configures pyarrow for it, also in subprocesses.

    Local mirrors are stored under `XDG_CACHE_HOME`. Change it to simulate another machine.
    """
    for name, value in build_s3_environment(s3_server).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HF_HOME", huggingface_hub.constants.HF_HOME)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "machine"))
    return f"s3://{create_bucket(s3_server)}"


@pytest.fixture(scope="session")
def scans(tmp_path_factory):
    """Class directories with 180 synthetic pages, and one truncated file named `cut-off`."""
    from ticrl.data.synthetic import generate_pages

    directory = generate_pages(
        tmp_path_factory.mktemp("scans"), page_count=180, num_classes=3, label_noise=0.05
    )
    page = next(path for path in sorted(directory.rglob("*")) if path.is_file())
    page.with_stem("cut-off").write_bytes(page.read_bytes()[:300])
    return directory


@pytest.fixture(scope="session")
def finished_run(ray_cluster, scans, tmp_path_factory):
    """The output directory of `ticrl.run` on `scans`, with `TINY_SETTINGS`."""
    output_directory = tmp_path_factory.mktemp("run")
    ticrl.run(scans, output_directory, **TINY_SETTINGS)
    return output_directory
