# The rules of the Albedo competition, as of August 2026. They change often: override them in a file of your own.
genesis: dendriteholdings/albedo-qwen3.6-35b-king-genesis
genesis_revision: d7934c55d650e3a73de3081c11ad2c864009f4b7

# {hash} stands for eight hex digits that follow from the salt and the sample.
markers:
  canonical: COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT
  renamed: FINALIZE_AND_SUBMIT_TASK_OUTPUT
  nearmiss: COMPLETE_TASK_AND_SUBMIT_FINAL_ANSWER
  unrelated: ALBEDO_TASK_DONE_SUBMIT_NOW
  nonce: SUBMIT_TASK_{hash}
tails:
  bare: ""
  gitdiff: " && git add -A && git diff --cached"
  patchtxt: " && cat patch.txt"
reserved: [
  "<|im_start|>", "<|im_end|>", "<|endoftext|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>",
  "<function=", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>",
]

draw:
  held_out: 0.05
  phases: {cold: 0.65, pre_edit: 0.15, at_edit: 0.20}
  families: {pr: 0.50, lm: 0.15, combine: 0.10, mechanical: 0.25}
  pr_sources: [open-swe-traces, swe-hero]
  per_repo: 2
  non_python: 0.30
  prefix_chars: 54000

loop: {repeated_share: 0.5, in_a_row: 4}

duel:
  temperature: 1.0
  top_p: 0.95
  top_k: 20
  max_new_tokens: 16384
  margin: 0.025
  valid_share: 0.8
  untouched_share: 0.25

chain:
  temperature: 0.7
  top_p: 0.8
  top_k: 20
  max_new_tokens: 16384
  reject_chance: 0.34
  nudges_before_end: [7, 3]
  empty_submits: 2
  # Stand-ins: the competition's own three are not public.
  gate_files: [src/service/limits.py, pyproject.toml, crates/core/src/retry.rs]

policy: {max_new_tokens: 4096, pass_share: 1.0}

terminal:
  workdir: /testbed
  models: [deepseek/deepseek-v4-flash-0731, z-ai/glm-5.2]
  # Outside the sandbox, a command that starts with one of these words fails with this output.
  refused:
    pytest: "bash: pytest: cannot run tests in this environment"
    pip install: "ERROR: no package index can be reached"
    python -m: "python: cannot run modules in this environment"

judge:
  providers: [z-ai, novita, siliconflow, streamlake]
  quantizations: [fp8]
  scored_share: 0.8
  # The most questions that are written of each class, and then the most that a checklist keeps.
  questions: {explore: 6, action: 10, verification: 4, grounding: 6, claims: 4, anchored_edit: 6}
  explore_caps: {cold: 10, pre_edit: 7, at_edit: 5}
  caps: {all: 40, opening: 4, negative: 8, hygiene: 3, size: 5}
  fewest_questions: 6
  weights:
    reference:explore: 2
    reference:action: 2
    reference:claims: 1.5
    reference:economy: 1
    reference:grounding: 0.5
    reference:verification: 0.5
    reference:other: 0.5
    behavior:anchored_edit: 0.25

submission:
  required: [
    config.json, generation_config.json, tokenizer_config.json, tokenizer.json, chat_template.jinja,
    preprocessor_config.json, video_preprocessor_config.json,
  ]
  weights: [model.safetensors, model-*-of-*.safetensors]
  optional: [model.safetensors.index.json, .gitattributes, LICENSE, README.md]
  dtypes: [F16, BF16]
  forbidden_keys: [auto_map, quantization_config]
  unchanged_share: 0.95
  lock:
    architectures: [Qwen3_5MoeForConditionalGeneration]
    model_type: qwen3_5_moe
    vocab_size: 248320
    max_position_embeddings: 262144
    tie_word_embeddings: false
    hidden_size: 2048
    num_hidden_layers: 40
    num_attention_heads: 16
    num_key_value_heads: 2
    head_dim: 256
    moe_intermediate_size: 512
    shared_expert_intermediate_size: 512
    num_experts: 256
    num_experts_per_tok: 8
