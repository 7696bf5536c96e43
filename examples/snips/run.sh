#!/usr/bin/env bash
# SmolLM2-135M learns to turn requests into JSON, and meets a prompted model of 360M that is held to the same schema.
#   bash examples/snips/run.sh FOLDER_WITH_SNIPS [OUT]
set -euo pipefail
out=${2:-runs/snips}

python "$(dirname "$0")/prepare.py" "$1" "$out/data"
tiltyard sft --model HuggingFaceTB/SmolLM2-135M-Instruct --data "$out/data/train.jsonl" --schema "$out/data/schema.json" \
    --epochs 0.5 --lr 3e-3 --batch-size 8 --holdout 0 --out "$out/model"
tiltyard duel --challenger "$out/model" --data "$out/data/test.jsonl" --by intent --out "$out/duel" \
    --king HuggingFaceTB/SmolLM2-360M-Instruct --king-system "@$out/data/prompt.txt" \
    --king-shots 14 --shots-data "$out/data/train.jsonl" --max-new-tokens 128
