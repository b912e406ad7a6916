# @package _global_
# REINFORCE++ (Hu 2025).
algorithm:
  advantage: reinforce_pp
rollout:
  samples_per_prompt: 1
