# @package _global_
# Classic RLHF with actor, critic, reference and reward model: PPO makes film reviews positive.
defaults:
  - ppo

model:
  path: distilbert/distilgpt2
data:
  train_files: generated:reviews
  val_files: generated:reviews-held-out
  rows_per_step: 32
rollout:
  max_new_tokens: 20
val:
  temperature: 1.0
  samples_per_prompt: 2
reward:
  model:
    path: distilbert/distilbert-base-uncased-finetuned-sst-2-english
    label: POSITIVE
    output: probability
algorithm:
  lam: 0.95
  kl_reward_coef: 0.02
  kl_target: 0.3
  kl_horizon_sequences: 500
actor:
  lr: ${x10_with_lora:3.0e-5}
  lr_schedule: linear
  min_lr_ratio: 0.2
critic:
  lr: ${x10_with_lora:3.0e-5}
run:
  steps: 40
  val_every: 10
