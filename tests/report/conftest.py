import pytest

from tests.report import sample_run
from ticrl.report import write_report
from ticrl.storage.directory import Directory


@pytest.fixture
def directory(tmp_path):
    """A run directory that does not exist yet."""
    return Directory(tmp_path / "run")


@pytest.fixture(scope="session")
def complete_run(tmp_path_factory):
    """A run directory whose report has a section for each kind of result."""
    directory = Directory(tmp_path_factory.mktemp("complete_run") / "run")
    sample_run.cache_pages(sample_run.write_pages(directory))
    sample_run.write_result(directory)
    sample_run.write_history(directory)
    sample_run.write_agent(directory)
    sample_run.write_trials(directory)
    sample_run.write_results(directory, standard=[0.5, 0.6, 0.7], agent=[0.54, 0.65, 0.76])
    write_report(directory)
    return directory
