recipe: grpo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: fp32  # bf16 would round away much of so short a run
data:
  train_files: train.jsonl
  val_files: test.jsonl
  rows_per_step: 4  # prompts in each step
rollout:
  samples_per_prompt: 8  # replies to each prompt, which GRPO compares with each other
  max_new_tokens: 32
reward:
  function: json_reward.py:score
actor:
  lr: 1.0e-5
  lr_schedule: linear
run:
  steps: 15
