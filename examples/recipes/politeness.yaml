# DPO on pairs that differ in politeness. The file is instruction-data-with-preference.json, from chapter 7 of
# Sebastian Raschka's LLMs-from-scratch repository. Name your copy with --set stages.0.dpo.data=PATH.
out: runs/politeness
model: HuggingFaceTB/SmolLM2-135M-Instruct
stages:
  - dpo: {data: instruction-data-with-preference.json, max_steps: 40, precision: bf16}
