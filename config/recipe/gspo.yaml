# @package _global_
# GSPO (Zheng et al. 2025): clips each response's ratio. That needs several updates a step: see actor.rows_per_update.
algorithm:
  advantage: grpo
  loss: gspo
  loss_aggregation: seq-mean-token-mean
  clip_low: 3.0e-4
  clip_high: 4.0e-4
