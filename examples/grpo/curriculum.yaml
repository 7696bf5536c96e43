# GSM8K, then MATH by rising level, from the Hub. For local files:
#   --set data.kwargs.gsm8k=PATH --set data.kwargs.math=PATH
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  use_lora_adapters: true
trainer:
  output_dir: runs/curriculum
  learning_rate: 1e-4
  warmup_steps: 2
  per_device_train_batch_size: 8
  gradient_accumulation_steps: 4
  report_to: none
data:
  provider: gsm8k_math_curriculum
  max_samples: 40
  holdout: 64
generation:
  num_generations: 8
  max_completion_length: 192
rewards:
  weights: {correctness: 1, think_format: 0.2, length: 0.2, repetition: 0.2}
