#!/usr/bin/env bash
# SmolVLM learns to answer questions about pictures. The king is the same model with a prompt.
#   bash examples/images/run.sh easy_vqa|bccd DATA_FOLDER [OUT]
set -euo pipefail
here=$(dirname "$0") out=${3:-runs/$1} model=HuggingFaceTB/SmolVLM-256M-Instruct
whole=(--image-options.do_image_splitting false) passes=(--epochs 1 --batch-size 16)
[ "$1" = easy_vqa ] || passes=(--epochs 5 --batch-size 8)

python "$here/prepare.py" "$1" "$2" "$out/data"
tiltyard sft --model $model --data "$out/data/train.jsonl" "${whole[@]}" --labels auto "${passes[@]}" --lr 5e-4 \
    --holdout 0 --out "$out/model"
# Both write freely, since the untrained model does worse when it is held to the labels.
tiltyard duel --challenger "$out/model" --king $model --data "$out/data/test.jsonl" "${whole[@]}" --labels none \
    --king-system 'Answer with one lowercase word, such as yes, no, a color or a shape.' \
    --metric "$here/words.py:first_label" --max-new-tokens 10 --strict-length --out "$out/duel"
