model:
  path: model
  dtype: fp32
  export_dtype: source
  chat_template: null
  chat_template_kwargs: {}
  trust_remote_code: false
  fast_path: true
  lora:
    rank: 0
    alpha: null
    target_modules: []
    path: null
data:
  train_files:
  - rows.jsonl
  val_files: []
  val_share: 0.0
  rows_per_step: 2
  max_prompt_tokens: 1024
  long_prompts: error
  max_tokens: 1024
  long_rows: truncate
  max_row_mib: 16.0
  shuffle: true
  system_prompt: null
  transform: null
  text_documents: file
  cache_dir: null
  columns:
    prompt: null
    messages: null
    answer: null
    response: null
    chosen: null
    rejected: null
    text: null
rollout:
  backend: auto
  samples_per_prompt: 2
  max_new_tokens: 4
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  stop: []
  cache_gib: auto
val:
  samples_per_prompt: 1
  temperature: 0.0
  max_new_tokens: null
reward:
  function: reward.py:score
  timeout_s: 60.0
  on_error: stop
  processes: 1
  model:
    path: null
    label: null
    output: logit
    tokens_per_micro_batch: 4096
algorithm:
  objective: rl
  advantage: gae
  loss: ppo
  loss_aggregation: token-mean
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: 3.0
  value_clip: 0.5
  gamma: 1.0
  lam: 1.0
  entropy_coef: 0.0
  kl_loss_coef: 0.0
  kl_loss_estimator: k3
  kl_reward_coef: 0.1
  kl_reward_estimator: k1
  kl_target: 0.01
  kl_horizon_sequences: 20
  truncated: keep
  truncated_penalty: 1.0
  beta: 0.1
  label_smoothing: 0.0
actor:
  lr: 0.01
  lr_schedule: constant
  warmup_steps: 0
  min_lr_ratio: 0.0
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.01
  max_grad_norm: 1.0
  rows_per_update: null
  epochs_per_step: 1
  tokens_per_micro_batch: 2048
  activation_checkpointing: false
critic:
  lr: 0.01
  lr_schedule: constant
  warmup_steps: 0
  min_lr_ratio: 0.0
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.01
  max_grad_norm: 1.0
  rows_per_update: null
  epochs_per_step: 1
  tokens_per_micro_batch: 2048
  activation_checkpointing: false
  model:
    path: null
reference:
  model:
    path: null
cluster:
  launcher: ray
  address: null
  device: cpu
  nodes: 1
  devices_per_node: 2
  sharding: full
  pools: {}
  start_timeout_s: 120.0
  optimize_device_cache: null
  optimize_cuda_cache: null
  optimize_xpu_cache: null
  force_compile: false
run:
  dir: run
  steps: 2
  epochs: null
  seed: 0
  val_every: 0
  save_every: auto
  keep_checkpoints: 2
  keep_best: false
  resume_from: null
  time_limit_s: null
  dump_rollouts: false
  plugins: []
  max_skipped_updates: 3
