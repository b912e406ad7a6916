# @package _global_
# Full PPO with four 1B models on one 48 GB Intel GPU. Give data.train_files. docs/memory.md has its plan.
defaults:
  - ppo

model:
  path: meta-llama/Llama-3.2-1B-Instruct
data:
  max_prompt_tokens: 512
  rows_per_step: 64
rollout:
  max_new_tokens: 512
reward:
  model:
    path: Skywork/Skywork-Reward-V2-Llama-3.2-1B
algorithm:
  lam: 0.95
  kl_reward_coef: 0.05
cluster:
  device: xpu
  devices_per_node: 1
  device_memory_gib: 48
