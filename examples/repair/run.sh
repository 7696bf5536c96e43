#!/usr/bin/env bash
# A model learns to repair a program with shell commands and to test its repair, in the sandbox. The king is its warm start.
#   bash examples/repair/run.sh MBPP_FOLDER QUIXBUGS_FOLDER [OUT [FLAG_OF_GRPO...]]
set -euo pipefail
here=$(dirname "$0") out=${3:-runs/repair} model=HuggingFaceTB/SmolLM2-135M-Instruct
playing=(--environment tiltyard.agent:Repair --environment-kwargs.command_seconds 3 --max-turns 5 --max-new-tokens 96)

python "$here/prepare.py" "$1" "$2" "$out/data"
SHOWN=$out/data/shown.jsonl tiltyard distill --teacher "$here/solver.py:solve" "${playing[@]}" --model $model \
    --data "$out/data/shown.jsonl" --epochs 1 --batch-size 4 --int8 --holdout 0 --out "$out/warm"
tiltyard grpo "$here/grpo.yaml" --set "model.name=$out/warm" --set "data.provider=$out/data/tasks.jsonl" \
    --set "trainer.output_dir=$out/rl" "${@:4}"

# A duel exits with 2 unless it ends in `go`.
for tasks in test new_kinds quixbugs; do
    tiltyard duel --challenger "$out/rl" --king "$out/warm" --data "$out/data/$tasks.jsonl" "${playing[@]}" \
        --strict-length --out "$out/$tasks" || [ $? = 2 ]
done
