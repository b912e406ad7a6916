# @package _global_
# GRPO teaches a 135M model to answer small sums, in minutes on a laptop.
defaults:
  - grpo

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: fp32  # in bf16, steps this small stay unseen by the forward pass until many have added up
data:
  train_files: generated:sums
  val_files: generated:sums-held-out
  rows_per_step: 4
rollout:
  samples_per_prompt: 8
  max_new_tokens: 24
reward:
  function: final_number
actor:
  lr: ${x10_with_lora:1.0e-5}
  lr_schedule: linear
run:
  steps: 15
