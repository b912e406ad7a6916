# @package _global_
# Supervised fine-tuning on conversations, or on prompts with responses.
algorithm:
  objective: sft
  loss: cross_entropy
data:
  rows_per_step: 16
actor:
  lr: ${x10_with_lora:2.0e-5}
  lr_schedule: linear
