# @package _global_
# Dr. GRPO (Liu et al. 2025): no division by a group's spread or by a response's length.
algorithm:
  advantage: dr_grpo
  loss_aggregation: seq-mean-token-sum-norm
