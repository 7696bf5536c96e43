#!/usr/bin/env bash
# Record three Meta-World tasks, train one policy on them, and test it. Sized for a CPU; repeat the command to resume.
#
#   examples/robot.sh [FOLDER] [MORE FLAGS FOR TRAINING]
set -euo pipefail
folder=${1:-runs/robot}
data=$folder/data

[ -d "$data/train.zarr" ] || tiltyard robot collect --out "$data" --val-episodes 5
tiltyard robot train --train_data_dir "$data/train.zarr" --eval_data_dir "$data/val.zarr" --out "$folder/policy" \
    --preset small --val_freq 500 "${@:2}"
tiltyard robot eval --policy "$folder/policy" --max-steps 200
