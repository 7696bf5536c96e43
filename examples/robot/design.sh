#!/usr/bin/env bash
# Duel three changes of design against the small preset, with three trainings on each side. Repeat to resume.
#
#   examples/robot/design.sh [FOLDER]
set -euo pipefail
folder=${1:-runs/design}

train() {
    tiltyard robot train --train_data_dir "$folder/data/train.zarr" --out "$folder/$1" \
        --preset small --shake 0.005 --train_iters 900 --seeds 3 "${@:2}"
}
duel() { # A verdict other than go exits with 2.
    tiltyard robot duel --out "$folder/duels/$1" --challenger "$folder/$2" --king "$folder/flow" \
        --seeds 3 --episodes 40 --max-steps 120 --seed 2 "${@:3}" || [ $? = 2 ]
}

[ -d "$folder/data/train.zarr" ] ||
    tiltyard robot collect --tasks pick-place-v3,hand-insert-v3 --episodes 10 --val-episodes 0 --dense --cameras high \
        --jitter 0.007 --seed 2 --out "$folder/data"
train flow
train ddpm --denoise_model ddpm --denoise_timesteps 25
train 2d --model_type denoise2d
duel one-step flow --denoise-timesteps 1 --king-timesteps 5
duel ddpm ddpm
duel 2d 2d
