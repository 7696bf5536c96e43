#!/usr/bin/env bash
# Train on a LeRobot data set, and duel two simple rules on its held-out episodes. Repeat the command to resume.
#
#   examples/robot/lerobot.sh DATA [FOLDER] [MORE FLAGS FOR TRAINING]
set -euo pipefail

tiltyard robot train --train_data_dir "$1" --out "${2:-runs/lerobot}" --preset small --train_iters 1000 "${@:3}"
