# @package _global_
# GSPO (Zheng et al. 2025). Its clip acts from a step's second update on: see actor.rows_per_update.
algorithm:
  advantage: grpo
  loss: gspo
  loss_aggregation: seq-mean-token-mean
  clip_low: 3.0e-4
  clip_high: 4.0e-4
