import json
import shutil
import stat

import pandas as pd
import pytest
from bs4 import BeautifulSoup

import ticrl
from tests.clusters import run_ticrl
from tests.pipeline import TINY_SETTINGS, build_flags
from ticrl.agent.tasks import prepare_proxy_tasks
from ticrl.data.synthetic import generate_pages
from ticrl.errors import InputError
from ticrl.storage.tables import read_table
from ticrl.workflows.context import RunContext
from ticrl.workflows.score import featurize_dataset
from ticrl.workflows.train_agent import extract_agent_run_config

pytestmark = pytest.mark.slow
FAST = {"measurer": {"quality": "fast", "image_size": 64}}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """54 labeled pages with one wrong label, and a directory with 6 unlabeled pages beside them."""
    root = tmp_path_factory.mktemp("review")
    pages = generate_pages(root / "pages", page_count=60, num_classes=3, label_noise=0)
    (root / "unlabeled").mkdir()
    for path in sorted(pages.glob("*/*"))[::10]:
        path.rename(root / "unlabeled" / path.name)
    min((pages / "letter").iterdir()).rename(pages / "form" / "misfiled.jpg")
    return pages


def read_review(directory):
    html = BeautifulSoup((directory / "review.html").read_bytes(), "html.parser")
    content = json.loads(html.find(id="content").string)
    return pd.DataFrame(content["pages"]), content


def test_review_rounds_share_a_directory_and_reach_the_model(data, tmp_path):
    out, corrections = tmp_path / "audit", tmp_path / "corrections.csv"
    arguments = {"unlabeled": data.parent / "unlabeled", **FAST}
    findings = ticrl.audit(data, out, **arguments).query("kind == 'wrong-label'")
    pages, content = read_review(out)
    assert stat.S_IMODE((out / "review.html").stat().st_mode) == 0o600
    assert len(pages) == len(set(content["images"])) == 60
    assert pages["label"].eq("").tolist() == [False] * 54 + [True] * 6
    assert pages["path"][0] == findings["path"].iloc[0] == "form/misfiled.jpg"
    assert pages.groupby(["label", "suggested_label"], sort=False).ngroup().is_monotonic_increasing

    rows = pages.iloc[[0, 1, 2, 54]].assign(action=["confirm", "relabel", "exclude", "label"])
    rows.loc[[1, 54], "label"] = rows["suggested_label"]
    rows.to_csv(corrections, index=False)
    findings = ticrl.audit(data, out, corrections=corrections, thumbnails=False, **arguments)
    pages, content = read_review(out)
    assert len(pages) == 56
    assert not pages["digest"].isin(rows["digest"]).any()
    assert not findings.query("kind == 'wrong-label'")["path"].isin(rows["path"]).any()
    assert all(digest in content["earlier_csv"] for digest in rows["digest"])
    assert content["images"] is None
    splits = read_table(out / "splits.csv").set_index("digest")
    assert rows["digest"][2] not in splits.index
    assert splits.loc[rows["digest"][[1, 54]], "label"].tolist() == rows["label"][[1, 54]].tolist()
    with pytest.raises(InputError, match="different run"):
        ticrl.audit(data, out, seed=1, **arguments)
    with pytest.raises(InputError, match="would lack the earlier reviews"):
        ticrl.audit(data, out, **arguments)
    assert read_review(out)[1] == content

    ticrl.fit(data, tmp_path / "fit", model="probe", corrections=corrections, **arguments)
    pd.testing.assert_frame_equal(
        read_table(tmp_path / "fit" / "splits.csv").set_index("digest"), splits
    )


def test_linear_probe_lists_no_confirmed_page(data, tmp_path):
    arguments = {
        "unlabeled": data.parent / "unlabeled",
        "measurer": FAST["measurer"] | {"name": "probe"},
    }
    issues = ticrl.audit(data, tmp_path / "out", thumbnails=False, **arguments).query(
        "kind == 'wrong-label'"
    )
    assert len(issues)
    issues[["path", "label"]].to_csv(tmp_path / "confirmed.csv", index=False)
    findings = ticrl.audit(
        data, tmp_path / "out", corrections=tmp_path / "confirmed.csv", **arguments
    )
    assert "wrong-label" not in set(findings["kind"])
    pages, content = read_review(tmp_path / "out")
    assert (len(pages), content["images"]) == (60 - len(issues), None)


def test_copy_remains_listed_if_a_row_excludes_the_original_by_path(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "pages")
    shutil.copy(copy / "form" / "misfiled.jpg", copy / "form" / "copy.jpg")
    (tmp_path / "rows.csv").write_text("path,label,action\nform/misfiled.jpg,,exclude\n")
    ticrl.audit(copy, tmp_path / "out", corrections=tmp_path / "rows.csv", thumbnails=False, **FAST)
    paths = read_review(tmp_path / "out")[0]["path"]
    assert (len(paths), paths[0]) == (54, "form/copy.jpg")


@pytest.fixture(scope="module")
def reviewed_rows(data):
    """Relabels a training page against its content, excludes another, and adds an unlabeled one."""
    table = RunContext.create(data).load_dataset().table.query("split == 'train'")
    paths = table.query("label == 'letter'")["path"][:2].tolist()
    paths.append(min((data.parent / "unlabeled").iterdir()).name)
    rows = pd.DataFrame({"path": paths, "label": "form", "action": ["", "exclude", ""]})
    rows.to_csv(data.parent / "reviewed.csv", index=False)
    return rows


@pytest.mark.parametrize(
    "settings",
    [{"deliver": "cascade"}, {"measurer.name": "probe", "agent.control.start": 0.5}],
    ids=["cascade", "student"],
)
def test_command_trains_on_the_corrected_pages(data, reviewed_rows, tmp_path, settings):
    unlabeled = data.parent / "unlabeled"
    flags = build_flags(**settings, schedule="hold", classifier={"epochs": 3})
    flags += ["--corrections", data.parent / "reviewed.csv", "--unlabeled", unlabeled]
    assert run_ticrl("fit", data, "--out", tmp_path, *flags) == 0

    relabeled, excluded, added = reviewed_rows["path"]
    pages = read_table(tmp_path / "pages.csv").set_index("path")
    assert (len(pages), excluded in pages.index) == (54, False)
    trusted_pages = pages.loc[[relabeled, str(unlabeled / added)]]
    assert trusted_pages["label"].tolist() == ["form", "form"]
    assert (trusted_pages["views"] > 0).all()


def test_agent_tasks_keep_trusted_labels_under_label_noise(data, reviewed_rows):
    settings = TINY_SETTINGS | {"agent": {"label_noises": [0.0, 0.6]}}
    context = RunContext.create(data, corrections=data.parent / "reviewed.csv", **settings)
    dataset = context.load_dataset()
    featurized = featurize_dataset(dataset, context.config, context.ray)
    trusted = dataset.trusted[featurized.train_indices]
    clean, noisy = prepare_proxy_tasks(featurized, extract_agent_run_config(context.config))

    assert (clean.components.labels != noisy.components.labels).mean() > 0.3
    for proxy in (clean, noisy):
        assert proxy.task.train.labels[trusted].tolist() == [dataset.classes.index("form")]
        assert proxy.task.targets.probabilities[trusted].max() == 1
