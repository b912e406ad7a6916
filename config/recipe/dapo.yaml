# @package _global_
# DAPO (Yu et al. 2025): GRPO with a higher upper clip, dynamic sampling and an overlong penalty.
algorithm:
  advantage: grpo
  clip_high: 0.28
  dual_clip: 10.0
  refill_rounds: 10
rollout:
  samples_per_prompt: 16
reward:
  overlong_tokens: ${fifth_of:${rollout.max_new_tokens}}
