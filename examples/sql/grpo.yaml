# run.sh fills in the model, the tasks and the output folder.
model: {name: runs/sql/warm, use_lora_adapters: true}
environment: {class_path: "tiltyard:Database", max_turns: 5}
data: {provider: runs/sql/data/tasks.jsonl, holdout: 0}
generation: {num_generations: 6, max_completion_length: 128, max_prompt_length: 1024, temperature: 1.0}
rewards: {weights: {sql: 1}}
# A failed episode has more turns. So each episode weighs the same, and not each token.
objective: {name: grpo}
trainer:
  output_dir: runs/sql/rl
  max_steps: 50
  per_device_train_batch_size: 24
  gradient_accumulation_steps: 1
  learning_rate: 1.5e-4
  warmup_steps: 0
  lr_scheduler_type: linear
  save_steps: 5
  shuffle_dataset: true
  sanity_log_examples: 1
  int8: true
  report_to: none
