"""Mutual exclusion between machines that write to one URI.

pyarrow has no conditional write. Each machine therefore writes its own claim file and then lists
all claims: object stores are strongly consistent, so of two machines at least one sees the other.
A claim expires unless it is renewed. Ages are differences of the store's own timestamps, so the
machines' clocks may differ.
"""

import random
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from ticrl.console import log_message
from ticrl.errors import InputError
from ticrl.storage import artifacts, filesystem
from ticrl.storage.uri import join_uri, redact_uri

_TIMEOUT_SECONDS = 60.0
_RENEWAL_INTERVAL_SECONDS = 5.0

_active_leases: set["_Lease"] = set()


@contextmanager
def hold_lease(uri: str, owner_id: str) -> Iterator[None]:
    """Hold the lease on the directory `uri`. Raise `InputError` if a running command has it.

    An existing claim of `owner_id` is replaced at once, so only one process at a time may use it.
    """
    lease, stop_event = _Lease(uri, owner_id), threading.Event()

    def renew_periodically() -> None:
        while not stop_event.wait(_RENEWAL_INTERVAL_SECONDS):
            # `validate_leases` raises the error, before the next write.
            with suppress(InputError):
                lease.renew()

    thread = threading.Thread(target=renew_periodically, daemon=True)
    try:
        lease.acquire()
        thread.start()
        _active_leases.add(lease)
        yield
    finally:
        _active_leases.discard(lease)
        stop_event.set()
        if thread.is_alive():
            thread.join()
        with suppress(InputError):
            lease.release()


def validate_leases(uri: str) -> None:
    """Raise `InputError` if this process has lost its lease on a directory that contains `uri`."""
    for lease in tuple(_active_leases):
        if redact_uri(uri).startswith(f"{lease.name}/") and lease.may_have_expired:
            lease.renew()


class _Lease:
    def __init__(self, uri: str, owner_id: str) -> None:
        self.name = redact_uri(uri).rstrip("/")
        self._claims_uri = join_uri(uri, artifacts.LEASE_CLAIMS)
        self._owner_id = owner_id
        self._mutex = threading.Lock()
        self._is_lost = False
        # Wall-clock time, because a monotonic clock stops while the machine is suspended.
        self._renewal_time = 0.0

    @property
    def may_have_expired(self) -> bool:
        return self._is_lost or time.time() - self._renewal_time > _TIMEOUT_SECONDS / 2

    def acquire(self) -> None:
        """Wait until the other claims expire, or raise as soon as one of them is renewed."""
        while True:
            self._renewal_time = time.time()
            self._write_claim()
            claims = filesystem.list_modification_times(self._claims_uri)
            if self._owner_id not in claims:
                # Another machine deleted this owner's expired claim just after it was rewritten.
                continue
            expiry_time = claims.pop(self._owner_id) - _TIMEOUT_SECONDS
            if all(timestamp < expiry_time for timestamp in claims.values()):
                break
            self.release()
            self._wait_for_expiry(claims, timeout=max(claims.values()) - expiry_time)
        for owner_id in claims:
            filesystem.delete_file(join_uri(self._claims_uri, owner_id))

    def renew(self) -> None:
        """Extend the lease. Raise `InputError` if another machine has acquired it."""
        with self._mutex:
            start_time = time.time()
            if self._owner_id not in filesystem.list_modification_times(self._claims_uri):
                self._is_lost = True
            if not self._is_lost:
                self._write_claim()
                # Another machine may have seen the expired claim just before this write.
                if self.may_have_expired:
                    self._is_lost = len(filesystem.list_modification_times(self._claims_uri)) > 1
            if self._is_lost:
                raise InputError(
                    f"The lock on {self.name} expired, and another command has acquired it."
                )
            self._renewal_time = start_time

    def release(self) -> None:
        filesystem.delete_file(join_uri(self._claims_uri, self._owner_id))

    def _wait_for_expiry(self, claims: Mapping[str, float], timeout: float) -> None:
        """Return when `claims` are released or after `timeout` seconds. Raise on a newer claim."""
        log_message(f"Waiting up to {timeout:.0f} s for the lock on {self.name}...")
        deadline = time.monotonic() + timeout
        while True:
            # The jitter separates two machines that started simultaneously.
            time.sleep(random.SystemRandom().uniform(0, _RENEWAL_INTERVAL_SECONDS))
            current_claims = filesystem.list_modification_times(self._claims_uri)
            if not current_claims.items() <= claims.items():
                raise InputError(
                    f"Output directory {self.name} is locked by a command on another machine."
                )
            if not current_claims or time.monotonic() > deadline:
                return

    def _write_claim(self) -> None:
        filesystem.create_empty_file(join_uri(self._claims_uri, self._owner_id))
