#!/usr/bin/env bash
# Record both ALOHA tasks as one LeRobot data set, train one policy of joints on it, and test it. Repeat to resume.
#
#   examples/robot/joints.sh [FOLDER] [MORE FLAGS FOR TRAINING]
set -euo pipefail
folder=${1:-runs/joints}

[ -d "$folder/data/meta" ] || tiltyard robot collect --format lerobot --out "$folder/data"
tiltyard robot train --train_data_dir "$folder/data" --out "$folder/policy" \
    --preset small --holdout 0 --train_iters 1500 "${@:2}"
tiltyard robot eval --policy "$folder/policy" --max-steps 200
