#!/usr/bin/env bash
# Train and test one policy for the ten tasks of Meta-World's MT10. Repeat the command to resume.
#
#   examples/robot/mt10.sh [FOLDER] [MORE FLAGS FOR TRAINING]
set -euo pipefail
folder=${1:-runs/mt10}
tasks=$(printf '%s-v3,' reach push pick-place door-open drawer-open drawer-close button-press-topdown peg-insert-side \
    window-open window-close)

[ -d "$folder/data/train.zarr" ] ||
    tiltyard robot collect --tasks "$tasks" --episodes 100 --val-episodes 0 --cameras high --jitter 0.007 \
        --out "$folder/data"
tiltyard robot train --train_data_dir "$folder/data/train.zarr" --out "$folder/policy" \
    --preset small --shake 0.003 --train_iters 10000 "${@:2}"
tiltyard robot eval --policy "$folder/policy" --max-steps 200
