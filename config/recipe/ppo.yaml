# @package _global_
algorithm:
  advantage: gae
rollout:
  samples_per_prompt: 1
