from pathlib import Path


def test_runs_killed_at_random_moments_end_as_unbroken_ones(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from soak import soak

    landed, _, differing = soak(tmp_path, kills=6, seed=0)
    assert (landed, differing) == (6, [])
