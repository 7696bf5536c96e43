# run.sh fills in the model, the tasks and the output folder.
model: {name: runs/lookup/warm, use_lora_adapters: true}
environment: {class_path: office.py:Office, max_turns: 5}
data: {provider: runs/lookup/tasks.csv, holdout: 100}
generation: {num_generations: 8, max_completion_length: 48, temperature: 1.0}
duel: {strict_length: true}
trainer:
  output_dir: runs/lookup/rl
  max_steps: 20
  per_device_train_batch_size: 32
  gradient_accumulation_steps: 1
  learning_rate: 1e-4
  warmup_steps: 2
  save_steps: 5
  sanity_log_examples: 1
  bf16: false
  report_to: none
