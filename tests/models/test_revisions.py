"""A Hub model that is only in the cache, as on a machine with no connection."""

import pytest
import tiny
from huggingface_hub import HfApi, constants
from huggingface_hub.hf_api import ModelInfo

import tiltyard
from tiltyard.core.storage import read_record
from tiltyard.models.locate import locate

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture(params=["unreachable", "listing fails"])
def cached(request, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--own--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, (name, commit) in enumerate({"v1": OLD, "main": NEW}.items()):
        tiny.save_model(repository / "snapshots" / commit, seed=seed)
        (repository / "refs" / name).write_text(commit)

    def fail(*_, **__):
        raise ConnectionError("no route")

    def found(_, repo_id, revision=None, **__):
        return ModelInfo(id=repo_id, sha={"v1": OLD, "main": NEW, None: NEW}.get(revision, revision))

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(HfApi, "repo_info", found if request.param == "listing fails" else fail)
    monkeypatch.setattr(HfApi, "list_repo_tree", fail)
    monkeypatch.setattr("huggingface_hub._snapshot_download.hf_hub_download", fail)


def test_a_run_records_its_commit_and_its_adapter_stays_on_that_one(cached, tmp_path):
    tiltyard.sft("own/tiny@v1", tiny.sums(4), tmp_path / "run", max_steps=1, holdout=0)
    assert read_record(tmp_path / "run/run.json")["commit"] == OLD
    assert (locate(tmp_path / "run").base.commit, locate("own/tiny").commit) == (OLD, NEW)
    with pytest.raises(tiltyard.TiltyardError, match="did not download"):
        locate("own/other")
