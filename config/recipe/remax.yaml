# @package _global_
# ReMax (Li et al. 2024): the baseline is the reward of a greedy response.
algorithm:
  advantage: remax
rollout:
  samples_per_prompt: 1
