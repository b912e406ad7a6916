# @package _global_
# CISPO (MiniMax-M1, 2025): clips the importance weights, so that every token keeps its gradient.
algorithm:
  advantage: grpo
  loss: cispo
  clip_low: 1.0
  clip_high: 0.2
