# @package _global_
# RLOO (Ahmadian et al. 2024).
algorithm:
  advantage: rloo
