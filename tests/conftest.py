import gc
import os
from functools import cache
from pathlib import Path

import pytest
import tiny
import torch
from hub_server import serving_hub
from hypothesis import settings

from tiltyard import TiltyardError
from tiltyard.cli.main import main
from tiltyard.environments.sandbox import Sandbox

# As in the command line: imports and models make many objects that live long, so collecting often is wasted work.
gc.set_threshold(200_000, 20, 20)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
# On tiny models, threads cost more than they save.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # For the processes that tests start.


def pytest_collection_modifyitems(items):
    """Files that start processes take longest, so they go first and neither worker ends alone."""
    items.sort(key=lambda item: item.path.stem not in ("test_ranks", "test_tasks", "test_soak", "test_pretend_device"))


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Every run collects garbage, which would spend a second on all that the tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="module")
def no_charts():
    """Reports have no curves and no interval, which take longer to draw than a tiny run does."""
    with pytest.MonkeyPatch.context() as patch:
        for chart in ("curves", "interval"):
            patch.setattr(f"tiltyard.report.charts.{chart}", lambda *_, **__: "")
        yield


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """The folder of a tiny random model, by architecture."""
    return cache(lambda architecture: tiny.save_model(tmp_path_factory.mktemp(architecture), architecture))


@pytest.fixture(scope="session")
def llama(models):
    return models("llama")


@pytest.fixture(scope="session")
def shared():
    if not os.environ.get("TILTYARD_TEST_DATA"):
        pytest.skip("TILTYARD_TEST_DATA is not set")
    return Path(os.environ["TILTYARD_TEST_DATA"])


@pytest.fixture
def hub(monkeypatch):
    with serving_hub(monkeypatch) as server:
        yield server


@pytest.fixture
def without_c_step(monkeypatch):
    """Every decode step goes once through `LanguageModel.hidden`, where a test can count its tokens."""
    monkeypatch.setattr("tiltyard.engine.sampling.c_step.CStep.suits", lambda _: False)


@pytest.fixture
def cli(capsys):
    """Run the command line in this process: (exit code, standard output, standard error)."""

    def run(*words):
        capsys.readouterr()
        return main([str(word) for word in words]), *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def sandboxed(tmp_path_factory):
    try:
        Sandbox(tmp_path_factory.mktemp("empty"), "/work", 9, 256, 100).close()
    except TiltyardError as error:
        pytest.skip(str(error))
