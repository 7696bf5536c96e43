import pytest
import trajectories

from tiltyard import agent
from tiltyard.agent.datasets.dataset import TrajectoryDataset
from tiltyard.agent.datasets.samples import Sample
from tiltyard.agent.profile import load_profile


@pytest.fixture(scope="session")
def profile():
    return load_profile("open")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Forty generated trajectories, imported."""
    folder = tmp_path_factory.mktemp("data")
    agent.import_traces(trajectories.write_trajectories(folder / "made"), dataset_root=folder / "root")
    return folder / "root"


@pytest.fixture
def space(tmp_path, data):
    """The options for a new workspace that holds those trajectories."""
    (tmp_path / "space").mkdir()
    (tmp_path / "space/data").symlink_to(data)
    return {"workspace": tmp_path / "space", "profile": "open"}


@pytest.fixture
def run(cli, space):
    return lambda *words: cli("agent", *words, "--workspace", space["workspace"], "--profile", space["profile"])


@pytest.fixture(scope="session")
def sample(data, profile):
    """The first trajectory, cut after its first turn."""
    dataset = TrajectoryDataset(data, profile)
    return Sample.cut(next(load() for _, load in dataset.scan(dataset.shards[0])), 1, "salt", profile)
