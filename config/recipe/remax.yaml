# @package _global_
# ReMax (Li et al. 2024).
algorithm:
  advantage: remax
rollout:
  samples_per_prompt: 1
