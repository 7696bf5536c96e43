"""Peak memory of `agent pack` on 400,000 trajectories.

    python benchmarks/agent_pack.py DATASET_ROOT SCRATCH

The imported trajectories in DATASET_ROOT are repeated to fill one shard, as a single row group with no dictionary,
which is the hardest layout to stream. That shard is linked 160 times, and a manifest describes every row.
"""

import json
import os
import subprocess
import sys
from multiprocessing import Process
from pathlib import Path

SHARDS, ROWS = 160, 2500


def fill(source: Path, root: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    real = pq.read_table(next(source.glob("*/data/train-*.parquet")), columns=["messages"])
    table = real.take([at % len(real) for at in range(ROWS)])
    table = table.append_column("instance_id", pa.array(f"repo{at}.pr_{at}" for at in range(ROWS)))
    (folder := root / "copies/data").mkdir(parents=True)
    pq.write_table(table, first := folder / "train-00000.parquet", use_dictionary=False)
    for number in range(1, SHARDS):
        (folder / f"train-{number:05d}.parquet").hardlink_to(first)
    described = json.loads((source / "manifest.json").read_text())["sources"][0]["shards"][0]["rows_meta"][0]
    shards = [{"rows_meta": [described] * ROWS}] * SHARDS
    (root / "manifest.json").write_text(json.dumps({"sources": [{"shards": shards}]}))
    print(f"{SHARDS * ROWS:,} trajectories, {SHARDS * table.nbytes / 1e9:.1f} GB of text", flush=True)


if __name__ == "__main__":
    scratch = Path(sys.argv[2])
    # In a process of its own, since a child starts from its parent's peak.
    (filling := Process(target=fill, args=(Path(sys.argv[1]), scratch / "data"))).start()
    filling.join()
    packing = subprocess.Popen([sys.executable, "-m", "tiltyard", "agent", "pack", "--workspace", scratch])
    _, status, used = os.wait4(packing.pid, 0)
    print(f"peak {used.ru_maxrss * 1024 / 1e9:.2f} GB, {(used.ru_utime + used.ru_stime) / 60:.1f} minutes of one core")
    sys.exit(os.waitstatus_to_exitcode(status))
