# @package _global_
# Continued pre-training on packed documents.
algorithm:
  objective: pretrain
  loss: cross_entropy
data:
  rows_per_step: 16
actor:
  lr: ${x10_with_lora:3.0e-5}
  lr_schedule: cosine
  min_lr_ratio: 0.1
