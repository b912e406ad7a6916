# @package _global_
# DPO (Rafailov et al. 2023), on pairs of a chosen and a rejected response.
algorithm:
  objective: dpo
  loss: sigmoid
data:
  rows_per_step: 16
actor:
  lr_schedule: linear
