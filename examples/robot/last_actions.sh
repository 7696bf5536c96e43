#!/usr/bin/env bash
# Duel a policy of joints without its last actions against one with them, with three trainings on each side.
# Repeat the command to resume.
#
#   examples/robot/last_actions.sh [FOLDER] [MORE FLAGS FOR TRAINING]
set -euo pipefail
folder=${1:-runs/last-actions}

[ -d "$folder/data/meta" ] || tiltyard robot collect --format lerobot --out "$folder/data"
for reads in true false; do
    tiltyard robot train --train_data_dir "$folder/data" --out "$folder/$reads" \
        --preset small --holdout 0 --train_iters 1500 --seeds 3 --last_actions $reads "${@:2}"
done
# The starts are not those that joints.sh tests on. A verdict other than go exits with 2.
tiltyard robot duel --challenger "$folder/false" --king "$folder/true" --out "$folder/duel" \
    --seeds 3 --episodes 40 --max-steps 200 --seed 100 || [ $? = 2 ]
