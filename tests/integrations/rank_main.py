"""One of two ranks. It runs each kind of training loop, and writes its batches as JSON."""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch.distributed as distributed
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from tests.integrations.toy import (
    BATCH_SIZE,
    ROUND_COUNT,
    BatchRecorder,
    create_network,
    create_sampler,
)
from tests.integrations.toy_lightning import fit_module
from tests.integrations.toy_transformers import train_model
from tests.policies import draw_random_metrics
from ticrl import InputError


def run_pytorch_loop(rank, stepping_ranks):
    """The ranks differ in their seed, their metrics, and whether they call `step`."""
    sampler, model = create_sampler(seed=rank), DistributedDataParallel(create_network())
    recorder, rng = BatchRecorder(sampler), np.random.default_rng(rank)
    for _ in range(ROUND_COUNT):
        for batch in DataLoader(sampler.dataset, BATCH_SIZE, sampler=sampler):
            recorder.record_batch(batch["pixel_values"])
            model(batch["pixel_values"]).sum().backward()
        if rank in stepping_ranks:
            sampler.step(**draw_random_metrics(rng))
    return recorder


def main(output_directory, rank):
    store = f"file://{output_directory / 'store'}"
    distributed.init_process_group("gloo", store, timedelta(seconds=240), world_size=2, rank=rank)
    ddp = {"strategy": "ddp", "devices": 2}
    recorders = {
        "all step": run_pytorch_loop(rank, (0, 1)),
        "one steps": run_pytorch_loop(rank, (1,)),
        "lightning": fit_module(create_sampler(), **ddp).recorder,
        "lightning unwrapped": fit_module(
            create_sampler(), use_distributed_sampler=False, **ddp
        ).recorder,
        "transformers": train_model(create_sampler(), output_directory, ddp_backend="gloo")[1],
    }
    results = {
        name: [recorder.batches, recorder.thresholds] for name, recorder in recorders.items()
    }
    try:
        list(create_sampler(views_per_round=10 + 10 * rank))
    except InputError as error:
        results["error"] = str(error)
    (output_directory / f"{rank}.json").write_text(json.dumps(results))
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["RANK"]))
