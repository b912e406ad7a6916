# @package _global_
# Train a Bradley-Terry reward model on pairs of a chosen and a rejected response.
algorithm:
  objective: reward_model
  loss: bradley_terry
data:
  rows_per_step: 16
actor:
  lr: ${x10_with_lora:2.0e-5}
  lr_schedule: linear
