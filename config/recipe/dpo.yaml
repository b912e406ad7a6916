# @package _global_
algorithm:
  objective: dpo
  loss: sigmoid
data:
  rows_per_step: 16
actor:
  lr_schedule: linear
