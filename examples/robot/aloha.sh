#!/usr/bin/env bash
# Record one of the two ALOHA tasks, train a policy on it, and test it. Repeat the command to resume.
#
#   examples/robot/aloha.sh turn|handover [FOLDER] [MORE FLAGS FOR TRAINING]
set -euo pipefail
task=aloha-$1
folder=${2:-runs/$task}
if [ "$1" = handover ]; then bimanual=true episodes=300 steps=3000; else bimanual=false episodes=150 steps=1500; fi

[ -d "$folder/data/train.zarr" ] ||
    tiltyard robot collect --tasks "$task" --episodes $episodes --val-episodes 0 --jitter 0.005 --size 64 \
        --out "$folder/data"
tiltyard robot train --train_data_dir "$folder/data/train.zarr" --out "$folder/policy" \
    --preset small --bimanual "$bimanual" --train_iters $steps "${@:3}"
tiltyard robot eval --policy "$folder/policy" --max-steps 200 --seed 1
