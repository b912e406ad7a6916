# @package _global_
# RLOO (Ahmadian et al. 2024): the baseline is the mean reward of a prompt's other samples.
algorithm:
  advantage: rloo
