# @package _global_
# PPO (Schulman et al. 2017), with a critic and GAE.
algorithm:
  advantage: gae
rollout:
  samples_per_prompt: 1
