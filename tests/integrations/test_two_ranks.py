import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.integrations.toy import PAGE_COUNT, ROUND_COUNT, RecordingScheduler, create_sampler

ENVIRONMENT = {
    "WORLD_SIZE": "2",
    "LOCAL_WORLD_SIZE": "2",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",
}
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def rank_results(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("ranks")
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.integrations.rank_main", output_directory],
            cwd=Path(__file__).parents[2],
            env=os.environ | ENVIRONMENT | {"RANK": rank, "LOCAL_RANK": rank},
        )
        for rank in "01"
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [json.loads((output_directory / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize(
    "loop", ["all step", "one steps", "lightning", "lightning unwrapped", "transformers"]
)
def test_ranks_share_thresholds_and_partition_the_single_process_order(rank_results, loop):
    (first, thresholds), (second, other_thresholds) = (rank[loop] for rank in rank_results)
    assert thresholds == other_thresholds
    assert len(set(thresholds)) == ROUND_COUNT
    round_indices = np.hstack(
        [np.reshape(batches, (ROUND_COUNT, PAGE_COUNT // 2)) for batches in (first, second)]
    )

    scheduler = RecordingScheduler()
    single_process_sampler = create_sampler(scheduler)
    for indices, threshold in zip(round_indices, dict.fromkeys(thresholds), strict=True):
        scheduler.load_state_dict(scheduler.state_dict() | {"threshold": threshold})
        assert sorted(indices) == sorted(single_process_sampler)


def test_mismatched_ranks_all_raise(rank_results):
    assert all("ranks have different" in rank["error"] for rank in rank_results)
