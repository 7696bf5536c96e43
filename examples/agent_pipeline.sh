#!/usr/bin/env bash
# All fifteen agent commands, from recorded runs to a judged duel, sized for a small model on a CPU.
#
#   examples/agent_pipeline.sh TRAJECTORIES [WORKSPACE]
#
# TRAJECTORIES is a folder of mini-swe-agent or SWE-agent files, or a log of tool calls. Repeat the command to resume.
#
#   MODEL      the model to start from
#   PRECISION  bf16 is faster on a processor that has instructions for it
#   WINDOW     the most tokens in a training row, and TURN the most in a turn
#   JUDGE      the judge's flags; without them its calls are only listed
#   SMOKE=1    two steps in each stage
set -euo pipefail
traces=${1:?Give a folder of trajectories}
workspace=${2:-runs/agent}
model=${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
precision=(--precision "${PRECISION:-auto}")
train=(--max-seq-len "${WINDOW:-768}" "${precision[@]}" ${SMOKE:+--smoke})
turn=(--max-new-tokens "${TURN:-112}")
play=(--max-seq-len 1536 "${turn[@]}" "${precision[@]}")
packs=$workspace/packs

agent() {
    echo "== tiltyard agent $*" >&2
    tiltyard agent "$@" --workspace "$workspace" --profile open
}
# A gate that says no-go exits 2. That is a result to read, so the script goes on.
gate() { agent "$@" || [ $? -eq 2 ]; }

agent import --data "$traces" --source traces --brief

# Each pack mixes in the one before it, so the last holds all three.
agent pack --max-examples 60
agent chain-gold --max-groups 6 --n-salts 1 --mix-pack "$packs/sft-60-sft-pack.jsonl" --mix-edit-n 21 --mix-submit-n 12
agent chain-pack --max-groups 35 --n-salts 2 --mix-pack "$packs/chain-gold-6-chain-gold.jsonl" --mix-n 75
agent dpo-pack
pack=$packs/chain-pack-35-chain-pack.jsonl
agent inspect --pack "$pack" --n 3

gate policy --challenger "$model" "${play[@]}" --out "$workspace/policy-before"

# In pack order, the turns of a conversation share a step, and their common prefix is computed once.
agent sft --model "$model" --pack "$pack" "${train[@]}" --lr 1e-3 --batch-size 6 --no-shuffle --holdout 16 --eval-steps 0
agent export --stage sft
agent rl --pack "$pack" "${train[@]}" "${turn[@]}" --max-steps 4 --lr 2e-5 --holdout 6
agent export --stage rl --genesis "$model"
agent dpo "${train[@]}" --max-steps 12 --batch-size 4 --lr 2e-5 --holdout 20 --eval-steps 0
agent export --stage dpo --genesis "$model"
agent check --path "$workspace/exports/dpo" --genesis "$model"

gate policy "${play[@]}" --out "$workspace/policy-after"
gate chain "${play[@]}" --turns 10 --out "$workspace/chain"
gate duel --king "$model" "${play[@]}" --turns 3 --out "$workspace/duel"
# shellcheck disable=SC2086
gate judge --run "$workspace/duel" ${JUDGE:---dry-run}
