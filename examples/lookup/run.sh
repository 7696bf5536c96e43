#!/usr/bin/env bash
# SmolLM2-135M learns to chain tool calls: first from a few scripted episodes, then by reward.
#   bash examples/lookup/run.sh [OUT]
set -euo pipefail
here=$(dirname "$0") out=${1:-runs/lookup}

mkdir -p "$out"
(echo seed; seq 1 8) > "$out/shown.csv"
(echo seed; seq 1001 2000) > "$out/tasks.csv"
tiltyard distill --teacher "$here/office.py:solve" --environment "$here/office.py:Office" \
    --model HuggingFaceTB/SmolLM2-135M-Instruct --data "$out/shown.csv" --batch-size 2 --holdout 0 --out "$out/warm"
# The closing duel's king is the starting model, which here is the warm start.
tiltyard grpo "$here/grpo.yaml" --set "model.name=$out/warm" --set "data.provider=$out/tasks.csv" \
    --set "trainer.output_dir=$out/rl"
