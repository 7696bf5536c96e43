#!/usr/bin/env bash
# A model learns to explore a database, try a query, correct it and answer with it. The king is its warm start.
#   bash examples/sql/run.sh SPIDER_FOLDER [OUT [FLAG_OF_GRPO...]]
set -euo pipefail
here=$(dirname "$0") out=${2:-runs/sql} model=HuggingFaceTB/SmolLM2-135M-Instruct
playing=(--environment tiltyard:Database --metric sql --max-turns 5 --max-new-tokens 128)

python "$here/prepare.py" "$1" "$out/data"
# A brief chat has far fewer tokens than an episode, so the model learns SQL first and the tools afterwards.
tiltyard sft --model $model --data "$out/data/brief.jsonl" --epochs 3 --lr 2e-3 --int8 --holdout 0 --out "$out/queries"
# Its drafts hold the mistakes that the teacher will correct.
[ -e "$out/drafts.jsonl" ] ||
    tiltyard predict --model "$out/queries" --data "$out/data/drafts.jsonl" --max-new-tokens 96 --out "$out/drafts.jsonl"
SHOWN=$out/data/played.jsonl DRAFTS=$out/drafts.jsonl tiltyard distill --teacher "$here/solver.py:solve" "${playing[@]}" \
    --model "$out/queries" --data "$out/data/played.jsonl" --epochs 1 --lr 8e-4 --batch-size 4 --micro-batch-tokens 2048 \
    --int8 --holdout 0 --out "$out/warm"
tiltyard grpo "$here/grpo.yaml" --set "model.name=$out/warm" --set "data.provider=$out/data/tasks.jsonl" \
    --set "trainer.output_dir=$out/rl" "${@:3}"

# A duel exits with 2 unless it ends in `go`.
for tasks in test unseen; do
    tiltyard duel --challenger "$out/rl" --king "$out/warm" --data "$out/data/$tasks.jsonl" "${playing[@]}" \
        --strict-length --out "$out/$tasks" || [ $? = 2 ]
done
