# The demo as a recipe, on the rows that `tiltyard demo` writes. It wins its duel, and is then stopped by the guard,
# which cannot show that it is no worse at GSM8K.
out: runs/orders
model: HuggingFaceTB/SmolLM2-135M-Instruct
stages:
  - sft: {data: runs/demo/train.jsonl, lr: 1e-3, holdout: 0}
  - export
  - check
  - duel:
      data: runs/demo/test.jsonl
      metric: json
      max_new_tokens: 64
      strict_length: true
      guards:
        - {data: "openai/gsm8k:main", split: test, limit: 400, metric: loss, tolerance: 0.1}
