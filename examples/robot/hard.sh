#!/usr/bin/env bash
# Train and test one policy for each of Meta-World's hard and very hard tasks, on ten demonstrations. Repeat to resume.
#
#   examples/robot/hard.sh [FOLDER] [TASK...]
set -euo pipefail
folder=${1:-runs/hard}
hard="assembly hand-insert pick-out-of-hole pick-place push push-back"
very_hard="shelf-place disassemble stick-pull stick-push pick-place-wall"
tasks=${*:2}

for task in ${tasks:-$hard $very_hard}; do
    here=$folder/$task
    [ -d "$here/data/train.zarr" ] ||
        tiltyard robot collect --tasks "$task-v3" --episodes 10 --val-episodes 0 --dense --cameras high --stride 2 \
            --jitter 0.007 --out "$here/data"
    tiltyard robot train --train_data_dir "$here/data/train.zarr" --out "$here/policy" \
        --preset small --shake 0.005 --shift 0.1 --augment true --train_iters 2000
    tiltyard robot eval --policy "$here/policy" --max-steps 200
done
