# @package _global_
algorithm:
  advantage: grpo
