import pytest
from robot import stores


@pytest.fixture(scope="session")
def store(tmp_path_factory):
    return stores.write(tmp_path_factory.mktemp("data") / "train.zarr", stores.arrays())


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    """Drawing them takes longer than these runs do."""
    monkeypatch.setattr("tiltyard.report.charts.curves", lambda *_, **__: "")
