# @package _global_
# CISPO (MiniMax-M1, 2025), whose weights have no lower bound.
algorithm:
  advantage: grpo
  loss: cispo
  clip_low: 1.0
  clip_high: 0.2
