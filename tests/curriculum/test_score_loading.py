import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from ticrl import CurriculumSampler, InputError, Scheduler
from ticrl.curriculum.policy import Policy
from ticrl.curriculum.state import PolicyConfig
from ticrl.storage.tables import format_table

POLICY = Policy.create_hold(PolicyConfig(), rounds=5)
PATHS = ["=a/1.png", "=a/2.png", "b/1.png", "b/2.png"]
TABLE = pd.DataFrame(
    {"path": PATHS, "page": 1, "label": list("aabb"), "difficulty": [1, 0.5, 0.5, 1]}
)


def select_easiest_half(scores, dataset=range(4), **kwargs):
    scheduler = Scheduler(POLICY, start=0.5)
    return sorted(set(CurriculumSampler(dataset, scores, scheduler=scheduler, **kwargs)))


@pytest.fixture
def run_directory(tmp_path):
    (tmp_path / "scores.csv").write_text(format_table(TABLE.iloc[[2, 0, 3, 1]]))
    (tmp_path / "scoring.json").write_text(json.dumps({"label_noise": 0.25}))
    return tmp_path


def test_scores_are_matched_by_path_after_moves_and_subsets(run_directory):
    for path in PATHS:
        (run_directory / "moved" / path).parent.mkdir(parents=True, exist_ok=True)
        (run_directory / "moved" / path).touch()
    dataset = ImageFolder(run_directory / "moved")
    assert (
        select_easiest_half(run_directory, dataset)
        == select_easiest_half(run_directory / "scores.csv", dataset)
        == [1, 2]
    )
    nested_subset = Subset(Subset(dataset, [3, 2, 1, 0]), torch.tensor([1, 0, 3, 2]))
    assert select_easiest_half(run_directory, nested_subset) == [0, 3]


def test_label_noise_estimate_sets_the_initial_threshold(run_directory):
    (run_directory / "policy").write_bytes(POLICY.to_bytes())
    kwargs = {"paths": PATHS, "rounds": 5, "policy": run_directory / "policy"}
    assert CurriculumSampler(
        PATHS, run_directory, **kwargs
    ).threshold == PolicyConfig().get_initial_threshold(0.25)
    assert CurriculumSampler(PATHS, run_directory, label_noise=0, **kwargs).threshold == 1
    (run_directory / "scoring.json").unlink()
    with pytest.raises(InputError, match=r"scoring\.json"):
        CurriculumSampler(PATHS, run_directory, **kwargs)


def test_unscored_rows_are_rejected_or_skipped(run_directory):
    paths = ["b/held-out.png", *PATHS]
    with pytest.raises(
        InputError, match=r"1 of 5 rows have no score, starting with b/held-out\.png"
    ):
        select_easiest_half(run_directory, paths, paths=paths)
    assert select_easiest_half(run_directory, paths, paths=paths, skip_unscored=True) == [2, 3]


def test_pages_of_one_file_are_matched_separately():
    table = TABLE.assign(path="scan.pdf", page=[1, 2, 3, 4])
    assert select_easiest_half(table, paths=[("scan.pdf", page) for page in (2, 1, 4, 3)]) == [0, 3]
    with pytest.raises(InputError, match="several pages"):
        select_easiest_half(table, paths=["scan.pdf"] * 4)


def test_longest_suffix_of_whole_path_components_matches():
    scores = {"1.png": 9, "a/1.png": 0}
    assert select_easiest_half(
        scores, range(2), paths=["/x/aa/1.png", "/x/a/1.png"], labels=[0, 0]
    ) == [1]


@pytest.mark.parametrize(
    "convert", [list, pd.Series, lambda values: torch.tensor(values, requires_grad=True)]
)
def test_scores_are_ranked_within_each_class(convert):
    assert select_easiest_half(convert([-3.0, -7.0, 1e9, np.inf]), labels=list("aabb")) == [1, 2]


@pytest.mark.parametrize(
    "scores, kwargs, message",
    [
        ([1, 2, 3], {}, "3 scores for the dataset's 4 rows"),
        (np.ones((4, 2)), {}, "one-dimensional"),
        (list("abcd"), {}, "must be numbers"),
        ([1, np.nan, 3, 4], {}, "starting with row 1"),
        (pd.Series([4, 3, 2, 1]).sort_values(), {}, "non-default index"),
        ([1, 2, 3, 4], {}, "Pass labels="),
        ([1, 2, 3, 4], {"labels": [0, 1]}, "2 labels"),
        ([1, 2, 3, 4], {"labels": ["a", "b", None, "a"]}, "Row 2 has no label"),
        ([], {"dataset": []}, "empty"),
        ([1], {"dataset": SimpleNamespace()}, "must have a length"),
        ("missing-directory", {}, "Cannot read scores from missing-directory"),
        (TABLE, {}, "Pass paths="),
        (TABLE, {"paths": PATHS[:3]}, "3 paths"),
        (TABLE, {"paths": [1, 2, 3, 4]}, "must be a str or PathLike"),
        (TABLE, {"paths": list("wxyz"), "skip_unscored": True}, "belong to this dataset"),
        (TABLE, {"paths": [*PATHS[:3], "val/b/1.png"]}, "Both b/1.png and val/b/1.png"),
        (TABLE.iloc[[0, 0]], {"paths": PATHS}, "twice"),
        (TABLE[["path"]], {"paths": PATHS}, "no column difficulty"),
    ],
)
def test_invalid_or_ambiguous_scores_are_rejected(scores, kwargs, message):
    with pytest.raises(InputError, match=message):
        select_easiest_half(scores, **kwargs)
