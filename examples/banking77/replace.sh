#!/usr/bin/env bash
# From unlabelled texts to a served model. The model that encoder.sh trained stands in for a paid endpoint,
# and the student has half its layers.
#   bash examples/banking77/replace.sh FOLDER_WITH_TRAIN_AND_TEST_CSV [TEACHER] [OUT]
set -euo pipefail
data=$1 teacher=${2:-runs/banking77-encoder} out=${3:-runs/banking77-student}
big='http://127.0.0.1:8101/v1#big' small=http://127.0.0.1:8102/v1
here=$(dirname "$0")
trap 'kill $(jobs -p)' EXIT
ready() { curl --silent --fail --retry 120 --retry-delay 1 --retry-connrefused --output /dev/null "$1/health"; }

tiltyard serve --model "$teacher" --port 8101 &
python "$here/clients.py" texts "$data/train.csv" "$out-texts.jsonl"
ready "${big%#*}"
tiltyard distill --teacher "$big" --model sentence-transformers/paraphrase-MiniLM-L3-v2 --data "$out-texts.jsonl" \
    --labels "$data/categories.json" --eval-data "$data/test.csv" --tolerance 0.02 --out "$out"

tiltyard serve --model "$out" --port 8102 --fallback "$big" --min-confidence 0.7 &
ready $small
python "$here/clients.py" measure $small "$data/test.csv"
