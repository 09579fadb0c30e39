import pytest

from tests.clusters import run_ticrl, start_loopback_cluster
from ticrl.cluster import diagnostics
from ticrl.cluster.diagnostics import check_storage
from ticrl.storage.directory import Directory


@pytest.mark.usefixtures("ray_cluster")
def test_healthy_machine_passes_and_leaves_no_files(tmp_path, capsys):
    assert run_ticrl("doctor", tmp_path, "--out", tmp_path / "run", "--timeout", 200) == 0
    report = capsys.readouterr().out
    for expected in (
        "cache:",
        "out:",
        "is readable",
        "torch 2.",
        "can read every path",
        "trained on",
    ):
        assert expected in report
    assert "FAIL" not in report
    assert list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("ray_cluster")
def test_version_mismatch_unreadable_path_and_timeout_are_reported(tmp_path, monkeypatch):
    actual = diagnostics.get_versions()
    monkeypatch.setattr(diagnostics, "get_versions", lambda: actual | {"torch": "0.1"})
    results = diagnostics.check_cluster([str(tmp_path / "absent")], 200)
    _, versions, data = next(results), next(results), next(results)
    results.close()
    assert (versions.status, versions.detail) == (
        "FAIL",
        f"torch is {actual['torch']}, but 0.1 on the driver",
    )
    assert data.status == "warn" and "absent" in data.detail

    *_, last = diagnostics.check_cluster([], 0.001)
    assert last.status == "FAIL" and "timed out after 0.001 s" in last.detail


def test_storage_checks_support_uris(s3_bucket, tmp_path):
    Directory(s3_bucket).write_text("pages.csv", "path,label")
    paths = [f"{s3_bucket}/pages.csv", f"{s3_bucket}/absent", str(tmp_path / "absent")]
    statuses = [result.status for result in check_storage(paths, s3_bucket)]
    assert statuses[2] != "FAIL" and statuses[3:] == ["ok", "FAIL", "FAIL"]
    Directory(s3_bucket).sync_from_remote()
    assert [path.name for path in Directory(s3_bucket).local.iterdir()] == ["pages.csv"]
    assert list(check_storage([], "s3://misspelled/run"))[2].status == "FAIL"


@pytest.mark.slow
def test_each_node_is_checked_and_unusable_gpu_fails(monkeypatch):
    # A nonexistent device, so that the test also passes on a host with a GPU.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "99")
    with start_loopback_cluster((1, 1), gpus=(0, 1)) as cluster:
        run = cluster.run_cli("doctor", "--address", cluster.address, "--timeout", "200")

    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    assert "but torch cannot use it" in run.stderr
    assert "workers: 2 by default, each with 1 CPUs and 0 GPUs" in run.stdout
    assert run.stdout.count(" versions: python") == 2
    assert run.stdout.count("CPU: trained on the CPU") == 1
    (failure,) = (line for line in run.stdout.splitlines() if line.startswith("FAIL"))
    assert "GPU 1/1: Ray lists a GPU, but torch" in failure
