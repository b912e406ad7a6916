# @package _global_
# GRPO (Shao et al. 2024), the default: advantages relative to the other samples of a prompt.
algorithm:
  advantage: grpo
