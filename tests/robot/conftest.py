import pytest
from robot import stores


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return stores.write(tmp_path_factory.mktemp("data") / "train.zarr", stores.arrays())


@pytest.fixture(autouse=True)
def _without_charts(no_charts):
    """No test in this folder reads a chart."""
