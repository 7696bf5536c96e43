# Your own data, reward and objective, from plugins.py beside this file.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  use_lora_adapters: true
trainer:
  output_dir: runs/plugins
  learning_rate: 1e-4
  max_steps: 30
  warmup_steps: 0
  report_to: none
data:
  provider: plugins.py:arithmetic
generation:
  max_completion_length: 24
objective:
  class_path: plugins.py:Reinforce
  kwargs: {penalty: 0.5}
rewards:
  weights:
    correctness: 1
    plugins.py:brevity: 0.1
  kwargs:
    plugins.py:brevity: {enough: 20}
