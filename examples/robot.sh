#!/usr/bin/env bash
# Record three Meta-World tasks, train one policy on them, and test it. Sized for a CPU; repeat the command to resume.
#
#   examples/robot.sh [FOLDER] [MORE FLAGS FOR TRAINING]
set -euo pipefail
folder=${1:-runs/robot}
data=$folder/data

[ -d "$data/train.zarr" ] || tiltyard robot collect --out "$data" --val-episodes 5
tiltyard robot train --train_data_dir "$data/train.zarr" --eval_data_dir "$data/val.zarr" --out "$folder/policy" \
    --backbone scratch --keypose_only false --relative_action true --num_history 2 --denoise_timesteps 5 \
    --embedding_dim 64 --num_attn_heads 4 --num_vis_instr_attn_layers 0 --num_proprio_attn_layers 2 \
    --num_shared_attn_layers 1 --num_branch_attn_layers 0 --fps_subsampling_factor 18 --dropout 0 --augment false \
    --workspace_normalizer_buffer 0.005 --batch_size 32 --lv2_batch_size 2 --num_workers 0 \
    --optimizer muon --lr 4e-3 --lr_scheduler cosine --warmup 30 --train_iters 3000 --val_freq 500 "${@:2}"
tiltyard robot eval --policy "$folder/policy" --max-steps 200
