"""Test the README and the docs. tests/integrations runs the examples of own-loop.md."""

import pkgutil
import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest

import ticrl
from docs.generate_settings import SETTINGS_PAGE, render_settings_page
from experiments.tables import RESULTS_PAGES, render_tables
from ticrl.cli import app
from ticrl.storage.serialization import read_yaml
from ticrl.workflows.config import RunConfig, iter_setting_names
from ticrl.workflows.context import RunContext
from ticrl.workflows.sweep import read_sweep_spec

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
MARKDOWN_FILES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]


def read_code_blocks(path, language):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", path.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [code for block_language, code in blocks if block_language == language]


def test_command_examples_parse():
    text = "".join(code for path in MARKDOWN_FILES for code in read_code_blocks(path, ""))
    commands = re.findall(r"^(?:\.venv/bin/)?ticrl (.*)", text.replace("\\\n", ""), re.MULTILINE)
    assert len(commands) > 15
    for command in commands:
        app.parse_args(shlex.split(command, comments=True), exit_on_error=False)


@pytest.mark.slow
def test_python_examples_run(scans, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scans").symlink_to(scans)
    Path("inbox").mkdir()
    shutil.copy(next(scans.glob("*/0*.jpg")), "inbox/scan.jpg")
    quick_fit = partial(ticrl.fit, epochs=2, image_size=32, measurer={"image_size": 64})
    monkeypatch.setattr(ticrl, "fit", quick_fit)
    namespace = {"ticrl": ticrl}

    exec(*read_code_blocks(DOCS / "commands.md", "python"), namespace)
    expected_labels = namespace["labels"]["top_label"].tolist()
    ticrl.export("runs/scans")
    for program in read_code_blocks(DOCS / "models.md", "python"):
        exec(program, namespace := {})
        assert namespace["labels"] == expected_labels


def test_yaml_examples_load(tmp_path):
    config_path, spec_path = tmp_path / "config.yaml", tmp_path / "spec.yaml"
    config_path.write_text(*read_code_blocks(DOCS / "commands.md", "yaml"))
    spec_path.write_text(*read_code_blocks(DOCS / "sweeps.md", "yaml"))
    assert RunContext.create("scans", config=config_path).config.classifier.learning_rate == 3e-4
    assert read_sweep_spec(spec_path).trial_count == read_yaml(spec_path)["trials"]


def test_settings_page_is_current():
    actual = SETTINGS_PAGE.read_text("utf-8")
    assert actual == render_settings_page(), "Run `python -m docs.generate_settings`."


def test_settings_page_lists_every_setting():
    listed_names = set(re.findall(r"^\| `(.*?)`", render_settings_page(), re.MULTILINE))
    expected = {
        re.sub(r"^(classifier|learner)\.", "", name) for name in iter_setting_names(RunConfig)
    }
    assert expected <= listed_names


def test_changelog_upgrade_targets_exist():
    changelog = (ROOT / "CHANGELOG.md").read_text("utf-8")
    new_names = re.findall(r"`(ticrl\.data\.[\w.]+)`", changelog)
    assert new_names
    assert all(callable(pkgutil.resolve_name(name)) for name in new_names)


@pytest.mark.parametrize("path", MARKDOWN_FILES, ids=lambda path: path.name)
def test_relative_links_resolve(path):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text("utf-8")):
        target = path.parent / (name or path.name)
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
            assert anchor in slugs


@pytest.mark.parametrize("page", RESULTS_PAGES, ids=lambda page: page.name)
def test_result_tables_are_current(page):
    markdown = page.read_text("utf-8")
    assert "<!-- table: " in markdown
    assert render_tables(markdown) == markdown
