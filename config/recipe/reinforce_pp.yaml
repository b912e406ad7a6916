# @package _global_
# REINFORCE++ (Hu 2025): returns normalised over the batch, with one sample per prompt.
algorithm:
  advantage: reinforce_pp
rollout:
  samples_per_prompt: 1
