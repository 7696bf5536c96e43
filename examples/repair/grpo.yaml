# run.sh fills in the model, the tasks and the output folder.
model: {name: runs/repair/warm, use_lora_adapters: true}
environment: {class_path: "tiltyard.agent:Repair", kwargs: {command_seconds: 3}, max_turns: 5}
data: {provider: runs/repair/data/tasks.jsonl, holdout: 0}
generation: {num_generations: 8, max_completion_length: 96, max_prompt_length: 1024, temperature: 1.0}
rewards: {weights: {"rewards.py:new_tries": 0.25}}
# A failed episode has more turns. So each episode weighs the same, and not each token.
objective: {name: grpo}
trainer:
  output_dir: runs/repair/rl
  max_steps: 30
  per_device_train_batch_size: 64
  gradient_accumulation_steps: 1
  learning_rate: 2.0e-4
  warmup_steps: 0
  lr_scheduler_type: linear
  save_steps: 5
  shuffle_dataset: true
  sanity_log_examples: 1
  int8: true
  report_to: none
