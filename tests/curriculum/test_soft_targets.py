import json
import pickle

import numpy as np
import pandas as pd
import pytest
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from ticrl import CurriculumSampler, InputError
from ticrl.curriculum.soft_targets import SOFT_TARGETS, dump_soft_targets
from ticrl.storage.tables import format_table

# Neither the rows nor the classes are in ImageFolder's order, and row 1 is a validation page.
RUN_CLASSES = ["memo", "form", "007"]
PATHS = ["memo/1.png", "form/3.png", "007/1.png", "form/1.png", "memo/2.png", "form/2.png"]
TABLE = pd.DataFrame(
    {
        "path": PATHS,
        "page": 1,
        "label": [path.partition("/")[0] for path in PATHS],
        "difficulty": [0.5, None, 1, 0.5, 1, 1],
    }
)
SCORED_PATHS = TABLE.dropna()["path"].tolist()
LABELS = [0, 2, 1, 0, 1]
PROBABILITIES = np.random.default_rng(0).dirichlet(np.ones(3), 5)
POSTERIORS = pd.DataFrame(PROBABILITIES, SCORED_PATHS, RUN_CLASSES)


@pytest.fixture
def run_directory(tmp_path):
    (tmp_path / "scores.csv").write_text(format_table(TABLE))
    (tmp_path / "keys.csv").write_text(format_table(TABLE[["path", "page"]]))
    (tmp_path / "scoring.json").write_text(json.dumps({"label_noise": 0.25}))
    (tmp_path / SOFT_TARGETS).write_bytes(dump_soft_targets(PROBABILITIES, RUN_CLASSES))
    for path in PATHS:
        (tmp_path / "data" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / path).touch()
    return tmp_path


def create_sampler(scores, dataset=None, **kwargs):
    if dataset is None:
        kwargs.setdefault("paths", SCORED_PATHS)
        dataset = kwargs["paths"]
    return CurriculumSampler(dataset, scores, **{"rounds": 3, "soft_targets": True} | kwargs)


def create_image_folder(run_directory, **kwargs):
    return ImageFolder(run_directory / "data", loader=str, **kwargs)


def test_rows_and_columns_follow_an_image_folder(run_directory):
    dataset = create_image_folder(run_directory)
    sampler = create_sampler(run_directory, dataset, skip_unscored=True)
    expected = POSTERIORS.reindex(sorted(PATHS), columns=dataset.classes, fill_value=0).to_numpy()
    np.testing.assert_allclose(sampler.soft_targets, expected, rtol=1e-5)
    *sample, targets = pickle.loads(pickle.dumps(sampler.soft_target_dataset))[4]
    assert tuple(sample) == dataset[4]
    np.testing.assert_allclose(targets, expected[4], rtol=1e-5)


def test_class_without_rows_is_matched_by_name(run_directory):
    subset = Subset(create_image_folder(run_directory), [5, 1])
    expected = POSTERIORS.loc[["memo/2.png", "form/1.png"], ["007", "form", "memo"]]
    np.testing.assert_allclose(create_sampler(run_directory, subset).soft_targets, expected, 1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_columns_follow_any_order_of_labels_or_classes(run_directory, seed):
    rng = np.random.default_rng(seed)
    paths, classes = rng.permutation(SCORED_PATHS).tolist(), rng.permutation(RUN_CLASSES).tolist()
    names = [path.partition("/")[0] for path in paths]
    for kwargs in (
        {"labels": [classes.index(name) for name in names]},
        {"labels": names, "classes": classes},
        {"classes": [name.upper() for name in classes]},
    ):
        actual = create_sampler(run_directory, paths=paths, **kwargs).soft_targets
        np.testing.assert_allclose(actual, POSTERIORS.loc[paths, classes], rtol=1e-5)


def test_omitted_class_is_renormalized_and_extra_class_is_zero(run_directory):
    paths = ["form/1.png", "memo/1.png"]
    actual = create_sampler(run_directory, paths=paths, classes=["form", "memo"]).soft_targets
    expected = POSTERIORS.loc[paths, ["form", "memo"]].to_numpy()
    np.testing.assert_allclose(actual, expected / expected.sum(1, keepdims=True), rtol=1e-5)
    actual = create_sampler(run_directory, classes=["other", *RUN_CLASSES]).soft_targets
    np.testing.assert_allclose(actual, np.pad(PROBABILITIES, [(0, 0), (1, 0)]), rtol=1e-5)


def test_injected_label_noise_does_not_change_the_columns(run_directory):
    flipped = TABLE.assign(original_label=TABLE["label"], label=np.roll(TABLE["label"], 1))
    (run_directory / "scores.csv").write_text(format_table(flipped))
    for kwargs in ({"labels": LABELS}, {"classes": RUN_CLASSES}):
        actual = create_sampler(run_directory, **kwargs).soft_targets
        np.testing.assert_allclose(actual, PROBABILITIES, rtol=1e-5)


def test_soft_targets_are_opt_in_and_start_with_all_pages(run_directory):
    assert create_sampler(run_directory, labels=LABELS).threshold == 1
    sampler = create_sampler(run_directory, soft_targets=False)
    assert sampler.threshold == pytest.approx(0.7)
    with pytest.raises(InputError, match="Create it with soft_targets=True"):
        _ = sampler.soft_targets


def test_sample_with_another_label_is_rejected(run_directory):
    dataset = create_image_folder(run_directory, target_transform=lambda label: 2 - label)
    with pytest.raises(InputError, match=r"has the label 2, .* class index 0"):
        create_sampler(run_directory, dataset, skip_unscored=True).soft_target_dataset[0]
    labels = [2 - label for label in dataset.targets]
    sampler = create_sampler(run_directory, dataset, skip_unscored=True, labels=labels)
    np.testing.assert_allclose(sampler.soft_target_dataset[0][2], PROBABILITIES[1], rtol=1e-5)


@pytest.mark.parametrize(
    ("kwargs", "message"),
    [
        ({}, "needs your class indices"),
        ({"labels": [0, 2, 1, 1, 1]}, "'memo' corresponds to both the class indices 0 and 1"),
        ({"labels": LABELS, "classes": sorted(RUN_CLASSES)}, "corresponds to both"),
        ({"labels": [0, -1, 1, 0, 1]}, "-1 is not a class index"),
        ({"labels": LABELS, "classes": RUN_CLASSES[:2]}, "2 is not a class index"),
        ({"classes": RUN_CLASSES[:2]}, "'007' is not in classes"),
        ({"paths": SCORED_PATHS[2:], "labels": LABELS[2:]}, "index of the run's class '007'"),
        ({"paths": SCORED_PATHS[2:], "classes": ["memo", "form", "7"]}, "class '007'"),
        ({"classes": RUN_CLASSES, "soft_targets": False}, "no effect"),
    ],
)
def test_ambiguous_class_order_is_rejected(run_directory, kwargs, message):
    with pytest.raises(InputError, match=message):
        create_sampler(run_directory, **kwargs)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (SOFT_TARGETS, b"truncated", "safetensors"),
        (SOFT_TARGETS, dump_soft_targets(PROBABILITIES * np.nan, RUN_CLASSES), "is corrupt"),
        (SOFT_TARGETS, dump_soft_targets(PROBABILITIES[1:], RUN_CLASSES), "was written for"),
        (SOFT_TARGETS, dump_soft_targets(PROBABILITIES, list("abc")), "was written for"),
        ("scores.csv", format_table(TABLE.sort_values("difficulty")).encode(), "was written for"),
    ],
    ids=["truncated", "nan", "row_count", "classes", "sorted"],
)
def test_inconsistent_files_are_rejected(run_directory, name, content, message):
    (run_directory / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        create_sampler(run_directory, labels=LABELS)


def test_scores_without_soft_targets_are_rejected(run_directory):
    with pytest.raises(InputError, match="directory of a TiCRL run"):
        create_sampler(TABLE, labels=LABELS)
    (run_directory / SOFT_TARGETS).unlink()
    with pytest.raises(InputError, match=r"soft_targets\.safetensors, which does not exist"):
        create_sampler(run_directory, labels=LABELS)
