import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ticrl.data.dataset import load_dataset
from ticrl.data.decoders.factory import read_pages
from ticrl.data.deduplication import find_candidate_pairs, find_connected_components
from ticrl.data.synthetic import generate_pages
from ticrl.errors import InputError


def simulate_rescan(page, seed=0):
    rng, (height, width) = np.random.default_rng(seed), page.shape
    warp = cv2.getRotationMatrix2D((width / 2, height / 2), rng.uniform(-0.8, 0.8), 1)
    warp[:, 2] += rng.uniform(-0.012, 0.012, 2) * width
    warped = cv2.warpAffine(page, warp, (width, height), borderValue=255)
    return (0.9 * warped + 8 + rng.normal(0, 3, page.shape)).clip(0, 255).astype(np.uint8)


def get_finding_pairs(dataset, kind):
    rows = dataset.findings[dataset.findings["kind"] == kind]
    return list(zip(rows["path"], rows["other_path"], strict=True))


def get_splits_by_path(dataset):
    return dict(zip(dataset.table["path"], dataset.table["split"], strict=True))


def test_duplicates_share_a_split_at_any_image_size(data_directory, save_pages):
    shutil.copy(data_directory / "a/0.png", data_directory / "b/copy.png")
    save_pages(
        "data/a/rescan.jpg", simulate_rescan(read_pages(data_directory / "a/1.png")[0]), quality=60
    )
    for seed in range(4):
        dataset = load_dataset(data_directory, seed=seed)
        assert get_finding_pairs(dataset, "duplicate") == [
            ("a/rescan.jpg", "a/1.png"),
            ("b/copy.png", "a/0.png"),
        ]
        assert all(
            get_splits_by_path(dataset)[path] == get_splits_by_path(dataset)[other]
            for path, other in get_finding_pairs(dataset, "duplicate")
        )
    assert get_finding_pairs(dataset, "conflict") == [("b/copy.png", "a/0.png")]
    small = load_dataset(data_directory, seed=3, image_size=32)
    assert (get_splits_by_path(small), small.pixels[:].shape) == (
        get_splits_by_path(dataset),
        (12, 32, 32),
    )


def test_many_rescans_form_one_group(data_directory, save_pages, draw_page):
    page = draw_page("article")
    for scan in range(3):
        for quality in range(80, 86):
            save_pages(
                f"data/a/scan-{scan}-{quality}.jpg", simulate_rescan(page, scan), quality=quality
            )
    actual = get_finding_pairs(load_dataset(data_directory), "duplicate")
    assert [other for _, other in actual] == ["a/scan-0-80.jpg"] * 17


def test_same_form_with_different_text_is_not_a_duplicate(data_directory, save_pages, draw_page):
    form = draw_page("form")
    for index, text in enumerate(["Ada Lovelace", "Alan M Turing"]):
        save_pages(f"data/a/form{index}.png", cv2.putText(form.copy(), text, (90, 300), 0, 0.5, 0))
    assert load_dataset(data_directory).findings.empty


def test_blank_pages_are_reported_and_not_grouped(tmp_path, save_pages, draw_page):
    white = np.full((336, 256), 255, np.uint8)
    for index in range(6):
        save_pages(
            f"{'ab'[index % 2]}/{index}.tif", draw_page(), white, simulate_rescan(white, index)
        )
    dataset = load_dataset(tmp_path)
    assert (
        dataset.findings[["kind", "page"]].to_numpy().tolist() == [["blank", 2], ["blank", 3]] * 6
    )
    assert dataset.table["split"].value_counts().tolist() == [12, 3, 3]


def test_pages_of_one_group_share_a_split(data_directory):
    table = load_dataset(data_directory).table[["path", "label"]].assign(group=[*"vwxyz"] * 2)
    table.to_csv(data_directory / "t.csv", index=False)
    for seed in range(4):
        splits = load_dataset(data_directory / "t.csv", seed=seed).table["split"].tolist()
        assert splits[:5] == splits[5:]


def test_leaks_in_provided_split_are_reported_without_reassignment(
    data_directory, save_pages, draw_page
):
    shutil.copy(data_directory / "a/0.png", data_directory / "copy.png")
    save_pages("data/two.tif", draw_page(), draw_page())
    (data_directory / "t.csv").write_text(
        "path,label,split,page,group\n"
        "a/0.png,a,train\ncopy.png,a,test\n"
        "two.tif,b,val,1\ntwo.tif,b,train,2\n"
        "b/0.png,b,test,,acme\nb/1.png,b,train,,acme\n"
    )
    dataset = load_dataset(data_directory / "t.csv")
    expected = [("copy.png", "a/0.png"), ("two.tif", "two.tif"), ("b/0.png", "b/1.png")]
    assert get_finding_pairs(dataset, "leak") == expected
    assert get_splits_by_path(dataset)["copy.png"] == "test"
    assert any("another split: 3" in note for note in dataset.notes)
    assert dataset.table["path"][dataset.leaked].tolist() == ["copy.png"]


def test_previous_splits_are_preserved_and_links_are_reported(data_directory, tmp_path, save_pages):
    before = load_dataset(data_directory)
    before.table.to_csv(tmp_path / "splits.csv", index=False)
    train, test = (
        before.table["path"][before.get_split_indices(split)[0]] for split in ("train", "test")
    )
    save_pages(
        "data/a/bridge.tif", *read_pages(data_directory / train), *read_pages(data_directory / test)
    )
    for index in range(5):
        save_pages(f"data/b/new{index}.png")
    after = load_dataset(data_directory, seed=9, splits=tmp_path / "splits.csv")
    assert get_splits_by_path(after).items() >= get_splits_by_path(before).items()
    assert get_splits_by_path(after)["a/bridge.tif"] == "test"
    assert get_finding_pairs(after, "link") == [("a/bridge.tif", train)] * 2
    assert after.table.query("label == 'b'")["split"].value_counts().tolist() == [7, 2, 1]


def test_previous_splits_of_another_dataset_are_rejected(data_directory, tmp_path):
    (tmp_path / "splits.csv").write_text("path,split\nother.png,train\n")
    with pytest.raises(InputError, match="none of the dataset's pages"):
        load_dataset(data_directory, splits=tmp_path / "splits.csv")


def test_approximate_neighbor_search_has_high_recall(monkeypatch):
    monkeypatch.setattr("ticrl.data.deduplication._LEAF_SIZE", 64)
    rng = np.random.default_rng(0)
    descriptors = np.tile(rng.standard_normal((1000, 99), np.float32), (2, 1))
    descriptors += 0.3 * rng.standard_normal(descriptors.shape, np.float32)
    descriptors /= np.linalg.norm(descriptors, axis=1, keepdims=True)
    actual = find_candidate_pairs(descriptors, np.arange(2000))
    assert (actual[:, 1] - actual[:, 0] == 1000).all()
    assert len(actual) > 990


def test_synthetic_pages_are_unique_deterministic_and_noisily_labeled(tmp_path):
    first, second = (load_dataset(generate_pages(tmp_path / name, page_count=60)) for name in "ab")
    assert first.findings.empty
    assert len(first.classes) == 6
    assert first.keys.tolist() == second.keys.tolist()
    true_labels = first.table["path"].str.extract(r"-(\w+)\.jpg", expand=False)
    assert (true_labels != first.table["label"]).sum() == 6


@pytest.mark.slow
def test_real_rescans_match_and_similar_receipts_do_not(real_data_directory, tmp_path, save_pages):
    receipt_paths = (real_data_directory / "receipts").glob("*/*")
    receipts = [
        path for path in receipt_paths if path.parent.name != "other" or path.stem[:2] == "23"
    ]
    originals = sorted((real_data_directory / "full-size").glob("*/*"))[::7]
    rescans = [
        save_pages(f"{n}.jpg", simulate_rescan(read_pages(p)[0], n))
        for n, p in enumerate(originals)
    ]
    paths = receipts + originals + rescans
    table = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
    table.to_csv(tmp_path / "t.csv", index=False)
    actual = set(map(frozenset, get_finding_pairs(load_dataset(tmp_path / "t.csv"), "duplicate")))
    expected = {frozenset(map(str, pair)) for pair in zip(originals, rescans, strict=True)}
    scanned_twice = frozenset(
        str(real_data_directory / f"receipts/other/{n}.jpg") for n in (235, 237)
    )
    assert actual - expected == {scanned_twice}
    assert len(expected - actual) <= 1


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), max_size=40))
def test_component_id_is_lowest_reachable_index(edges):
    sources, targets = np.array(edges, np.intp).reshape(-1, 2).T
    adjacency = np.eye(30, dtype=bool)
    adjacency[sources, targets] = adjacency[targets, sources] = True
    expected = np.linalg.matrix_power(adjacency, 30).argmax(axis=1)
    np.testing.assert_array_equal(find_connected_components(30, sources, targets), expected)
