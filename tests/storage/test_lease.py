"""Only one machine at a time writes to a run directory at a URI."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from ticrl.errors import InputError
from ticrl.storage import filesystem, lease
from ticrl.workflows.run_directory import RunDirectory

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def shorten_renewal_interval(monkeypatch):
    monkeypatch.setattr(lease, "_RENEWAL_INTERVAL_SECONDS", 0.2)


@pytest.fixture(params=["s3", "file"])
def uri(request, s3_bucket, tmp_path):
    return f"{s3_bucket}/run" if request.param == "s3" else (tmp_path / "run").as_uri()


def list_claims(uri):
    return list(filesystem.list_modification_times(f"{uri}/.leases"))


def test_second_machine_is_rejected_until_release(uri, switch_machine):
    with RunDirectory(uri).acquire_lock() as directory:
        switch_machine("second")
        with pytest.raises(InputError, match="another machine"), RunDirectory(uri).acquire_lock():
            pass
        directory.write_text("result", "first")
    with RunDirectory(uri).acquire_lock() as directory:
        assert (directory.local / "result").read_text() == "first"
        assert directory.has_file(".ticrl-run")
    assert list_claims(uri) == []


def test_claim_of_killed_command_is_replaced(uri, switch_machine, monkeypatch, capsys):
    with RunDirectory(uri).acquire_lock():
        (owner_id,) = list_claims(uri)
    filesystem.create_empty_file(f"{uri}/.leases/{owner_id}")
    with RunDirectory(uri).acquire_lock():
        assert "Waiting" not in capsys.readouterr().err

    filesystem.create_empty_file(f"{uri}/.leases/{owner_id}")
    monkeypatch.setattr(lease, "_TIMEOUT_SECONDS", 1)
    switch_machine("second")
    with RunDirectory(uri).acquire_lock():
        assert owner_id not in list_claims(uri)


def test_write_fails_after_lease_is_lost(uri, monkeypatch):
    monkeypatch.setattr(lease, "_RENEWAL_INTERVAL_SECONDS", 60)
    with RunDirectory(uri).acquire_lock() as directory:
        filesystem.delete_file(f"{uri}/.leases/{list_claims(uri)[0]}")
        monkeypatch.setattr(lease, "_TIMEOUT_SECONDS", 0)
        with pytest.raises(InputError, match="expired"):
            (directory / "state").write_text("result", "stale")
    assert not filesystem.uri_exists(f"{uri}/state/result")


def test_simultaneous_owners_never_overlap(uri):
    holders, holder_counts = set(), []

    def use_lease(owner_id):
        with suppress(InputError), lease.hold_lease(uri, owner_id):
            holders.add(owner_id)
            time.sleep(0.3)
            holder_counts.append(len(holders))
            holders.remove(owner_id)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(use_lease, "abcd"))
    assert set(holder_counts) == {1}
