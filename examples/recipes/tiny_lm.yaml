# A language model from nothing: pretrain on GSM8K as text, tune it on the questions, and duel the pretrained model.
out: runs/tiny-lm
stages:
  - pretrain: {data: &rows "openai/gsm8k:main", params: 1M, max_steps: 200, max_seq_len: 256}
  - sft: {data: *rows, full: true, lr: 1e-3, max_steps: 100, holdout: 0}
  - export
  - check
  - duel: {data: "openai/gsm8k:main", split: test, limit: 200, metric: loss}
