import json
import math
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import ray

from tests.clusters import run_ticrl, start_loopback_cluster, wait_until
from tests.policies import create_random_policy, draw_random_metrics, write_policy
from ticrl.curriculum.scheduler import Scheduler
from ticrl.errors import InputError
from ticrl.serving import server

CLIENT_SCRIPT = """
import os, signal, sys, numpy as np
from tests.policies import draw_random_metrics
from ticrl.curriculum.scheduler import Scheduler
from ticrl.serving.server import get_server_status
from ticrl.errors import InputError

address, policy = sys.argv[1:]
signal.signal(signal.SIGTERM, signal.SIG_IGN)
served, local = Scheduler.connect(address, rounds=9), Scheduler.load(policy, rounds=9)
assert signal.getsignal(signal.SIGTERM) == signal.SIG_IGN
for seed in range(4):
    metrics = draw_random_metrics(np.random.default_rng(seed))
    assert served.step(**metrics) == local.step(**metrics)
    if seed == 1:
        os.kill(get_server_status("scheduler").pid, signal.SIGKILL)
try:
    Scheduler.connect(address + "0")
except InputError as error:
    print(error)
"""


@pytest.fixture
def address(ray_cluster):
    server.start_server(create_random_policy(0), "scheduler")
    yield ray.get_runtime_context().gcs_address
    with suppress(InputError):
        server.stop_server("scheduler")


def run_steps(scheduler, seeds):
    return [scheduler.step(**draw_random_metrics(np.random.default_rng(seed))) for seed in seeds]


def test_concurrent_runs_match_local_scheduler_across_actor_restarts(address):
    policy, killed = create_random_policy(0), []

    def run_client(seed):
        rng = np.random.default_rng(seed)
        runs = [(Scheduler.connect(address), Scheduler(policy)) for _ in range(25)]
        rounds_after_kills = 0
        while rounds_after_kills < 2:
            rounds_after_kills += len(killed) == 2
            for served, local in runs:
                metrics = draw_random_metrics(rng)
                assert served.step(**metrics) == local.step(**metrics)
        return [(served.state_dict(), local.state_dict()) for served, local in runs]

    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(run_client, seed) for seed in range(4)]
        try:
            for _ in range(2):
                wait_until(lambda: server.get_server_status("scheduler").steps_since_start > 200)
                pid = server.get_server_status("scheduler").pid
                os.kill(pid, signal.SIGKILL)
                killed.append(pid)
        finally:
            killed += [None] * (2 - len(killed))
        states = [pair for future in clients for pair in future.result()]

    assert len({*killed, server.get_server_status("scheduler").pid}) == 3
    assert len(states) == 100
    assert all(served == local | {"policy": policy.digest} for served, local in states)


def test_swap_affects_only_new_runs_after_restart_and_resume(address, tmp_path, capsys):
    old, new = (run_steps(Scheduler(create_random_policy(seed)), range(6)) for seed in (0, 1))
    in_progress = Scheduler.connect(address)
    assert run_steps(in_progress, range(2)) == old[:2] != new[:2]

    assert run_ticrl("serve", "swap", write_policy(tmp_path / "new", 1), "--address", address) == 0
    status = json.loads(capsys.readouterr().out)
    os.kill(status["pid"], signal.SIGKILL)

    assert (status["policy"], status["policies_kept"]) == (create_random_policy(1).digest, 2)
    assert run_steps(in_progress, range(2, 4)) == old[2:4]
    resumed = Scheduler.connect(address)
    resumed.load_state_dict(json.loads(json.dumps(in_progress.state_dict())))
    assert run_steps(resumed, range(4, 6)) == old[4:]
    assert run_steps(Scheduler.connect(address), range(6)) == new


def test_invalid_input_is_rejected_and_state_is_unchanged(address):
    scheduler = Scheduler.connect(address)
    before, valid_metrics = scheduler.state_dict(), draw_random_metrics(np.random.default_rng(0))
    for name, value in [("val_loss", math.nan), ("train_loss", -1), ("val_accuracy", 93)]:
        with pytest.raises(InputError, match=f"^{name} must be"):
            scheduler.step(**valid_metrics | {name: value})
    assert scheduler.state_dict() == before
    with pytest.raises(InputError, match=r"^rounds must be"):
        Scheduler.connect(address, rounds=0)
    with pytest.raises(InputError, match="No server named other"):
        Scheduler.connect(address, name="other")
    with pytest.raises(InputError, match="may contain only letters"):
        server.start_server(create_random_policy(0), "scheduler/policy")
    with pytest.raises(InputError, match="runs another policy"):
        server.start_server(create_random_policy(1), "scheduler")
    assert server.start_server(create_random_policy(0), "scheduler") == server.get_server_status(
        "scheduler"
    )


def test_run_raises_while_server_is_stopped_and_resumes_after_restart(address):
    scheduler = Scheduler.connect(address)
    server.start_server(create_random_policy(1), "scheduler2")
    assert run_ticrl("serve", "stop", "--address", address) == 0
    with pytest.raises(InputError, match="No server named scheduler "):
        run_steps(scheduler, [0])
    assert server.get_server_status("scheduler2").policy == create_random_policy(1).digest
    server.stop_server("scheduler2")

    server.start_server(create_random_policy(1), "scheduler")
    with pytest.raises(InputError, match="does not have this run's policy"):
        run_steps(scheduler, [0])
    server.swap_policy(create_random_policy(0), "scheduler")
    assert run_steps(scheduler, [0]) == run_steps(Scheduler(create_random_policy(0)), [0])


def test_serve_requires_address(tmp_path, capsys):
    assert run_ticrl("serve", write_policy(tmp_path / "policy", 0)) == 2
    assert "--address is required" in capsys.readouterr().err


@pytest.mark.slow
def test_server_outlives_command_and_policy_file(tmp_path):
    served, kept = (write_policy(tmp_path / name, 0) for name in ("served", "kept"))
    with start_loopback_cluster((1,)) as cluster:
        started = cluster.run_cli("serve", served, "--address", cluster.address)
        served.unlink()
        client = cluster.run_python(
            "-c", CLIENT_SCRIPT, cluster.address, kept, cwd=Path(__file__).parents[2]
        )
        status = cluster.run_cli("serve", "status", "--address", cluster.address)

    assert (started.stderr, client.stderr, status.stderr) == ("", "", "")
    assert client.stdout.startswith("Cannot connect to")
    before, after = json.loads(started.stdout), json.loads(status.stdout)
    assert before["policy"] == after["policy"] == create_random_policy(0).digest
    assert before["pid"] != after["pid"]
    assert after["steps_since_start"] == 2
