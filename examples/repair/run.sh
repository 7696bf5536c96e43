#!/usr/bin/env bash
# A model learns to repair a program with shell commands, in the sandbox. The king is its warm start.
#   bash examples/repair/run.sh MBPP_FOLDER QUIXBUGS_FOLDER [OUT]
set -euo pipefail
here=$(dirname "$0") out=${3:-runs/repair} model=HuggingFaceTB/SmolLM2-135M-Instruct
playing=(--environment tiltyard.agent:Repair --max-turns 4 --max-new-tokens 96)

python "$here/prepare.py" "$1" "$2" "$out/data"
SHOWN=$out/data/shown.jsonl tiltyard distill --teacher "$here/solver.py:solve" "${playing[@]}" --model $model \
    --data "$out/data/shown.jsonl" --epochs 1 --batch-size 4 --int8 --holdout 0 --out "$out/warm"
tiltyard grpo "$here/grpo.yaml" --set "model.name=$out/warm" --set "data.provider=$out/data/tasks.jsonl" \
    --set "trainer.output_dir=$out/rl"

# A duel exits with 2 unless it ends in `go`.
duel() { tiltyard duel "${playing[@]}" --strict-length "$@" || [ $? = 2 ]; }
for tasks in test quixbugs; do
    duel --challenger "$out/rl" --king "$out/warm" --data "$out/data/$tasks.jsonl" --out "$out/$tasks"
done
duel --challenger "$out/rl" --king $model --data "$out/data/test.jsonl" --out "$out/base"
