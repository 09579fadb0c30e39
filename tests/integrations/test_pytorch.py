import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.integrations.toy import (
    BATCH_SIZE,
    PAGE_COUNT,
    ROUND_COUNT,
    BatchRecorder,
    create_sampler,
)
from tests.policies import draw_random_metrics
from ticrl import InputError


def run_rounds(sampler, round_count, **kwargs):
    loader, recorder = (
        DataLoader(sampler.dataset, BATCH_SIZE, sampler=sampler, **kwargs),
        BatchRecorder(sampler),
    )
    for _ in range(round_count):
        assert len(loader) == PAGE_COUNT // BATCH_SIZE
        for batch in loader:
            recorder.record_batch(batch["pixel_values"])
        sampler.step(**draw_random_metrics(np.random.default_rng(sampler.round)))
    return recorder


def test_batch_count_is_constant_while_the_threshold_changes():
    sampler = create_sampler()
    selected_count = len(sampler.selected())
    recorder = run_rounds(sampler, ROUND_COUNT)
    assert len(recorder.batches) == ROUND_COUNT * PAGE_COUNT // BATCH_SIZE
    assert len(sampler.selected()) != selected_count


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_prefetching_workers_load_the_current_rounds_indices(persistent):
    recorder = run_rounds(
        create_sampler(), 3, num_workers=1, prefetch_factor=8, persistent_workers=persistent
    )
    assert recorder.batches == run_rounds(create_sampler(), 3).batches


def test_step_during_an_iteration_is_rejected():
    sampler = create_sampler()
    batches = iter(DataLoader(sampler.dataset, BATCH_SIZE, sampler=sampler))
    next(batches)
    sampler.step(**draw_random_metrics(np.random.default_rng(0)))
    with pytest.raises(InputError, match="during an iteration"):
        next(batches)


def test_resumed_run_matches_the_reference():
    first, second, file = create_sampler(), create_sampler(seed=5), io.BytesIO()
    before = run_rounds(first, 2)
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    after, reference = run_rounds(second, 2), run_rounds(create_sampler(), 4)
    assert before.batches + after.batches == reference.batches
    assert before.thresholds + after.thresholds == reference.thresholds


def test_sampler_imports_neither_torch_nor_ray():
    code = (
        "import sys; from ticrl import CurriculumSampler; print({'torch', 'ray'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.slow
@pytest.mark.parametrize("extra", ["lightning", "transformers"])
def test_import_error_names_the_missing_extra(extra, monkeypatch):
    monkeypatch.delitem(sys.modules, f"ticrl.integrations.{extra}", raising=False)
    for name in ("lightning.pytorch", "accelerate"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf"pip install '\.\[{extra}\]'"):
        __import__(f"ticrl.integrations.{extra}")
