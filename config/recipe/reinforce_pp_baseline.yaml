# @package _global_
# REINFORCE++ with a group's mean as its baseline (Hu 2025).
algorithm:
  advantage: reinforce_pp_baseline
