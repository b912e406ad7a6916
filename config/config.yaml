# The defaults that Hydra starts from. docs/settings.md says what each setting means.
# scripts/write_settings.py writes the groups from framework/settings/groups, so change a default there.
# ${x10_with_lora:N} is N, or 10 N with LoRA.
defaults:
  - _self_
  - recipe: grpo
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

model:
  path: null
  revision: null
  dtype: auto
  export_dtype: source
  chat_template: null
  chat_template_kwargs: {}
  max_position_embeddings: null
  trust_remote_code: false
  fast_path: true
  compile: auto
  lora:
    rank: 0
    alpha: null
    target_modules: null
    path: null
    revision: null

data:
  train_files: null
  val_files: null
  val_share: 0.0
  revision: null
  weights: []
  max_rows: null
  max_val_rows: null
  rows_per_step: 32
  max_prompt_tokens: 1024
  long_prompts: error
  max_tokens: 1024
  long_rows: truncate
  max_row_mib: 16.0
  shuffle: true
  system_prompt: null
  special_tokens_as_text: false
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
    enable_thinking: null

rollout:
  backend: auto
  samples_per_prompt: 8
  max_new_tokens: 512
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  stop: []
  cache_gib: auto
  tensor_parallel_size: 1
  vllm: {}
  max_staleness: 0
  max_log_prob_difference: 0.15

val:
  samples_per_prompt: 1
  temperature: 0.0
  top_p: null
  top_k: null
  max_new_tokens: null

agent:
  tools: []
  environment: null
  program: null
  max_turns: null
  limit_penalty: 0.0
  max_calls_per_turn: null
  max_result_tokens: null
  max_result_characters: null
  result_keeps: ends
  call_format: auto
  default_loop: tool_agent
  call_timeout_s: 60.0
  timeout_s: 3600.0
  retries: 0
  concurrency: 1024
  processes: 256
  start_method: fork
  spread: false
  listen_host: 127.0.0.1
  max_request_mib: 16
  sandbox:
    timeout_s: 10.0
    memory_mib: 1024
    processes: 64
    output_kib: 64

reward:
  function: null
  weight: 1.0
  kwargs: {}
  functions: null
  timeout_s: 60.0
  on_error: stop
  max_failed_steps: null
  retries: 0
  retry_pause_s: 1.0
  keep_special_tokens: false
  processes: 2
  concurrency: 32
  overlong_tokens: 0
  overlong_penalty: 1.0
  model:
    path: null
    revision: null
    label: null
    output: logit
    weight: 1.0
    tokens_per_micro_batch: auto

algorithm:
  objective: rl
  advantage: grpo
  loss: ppo
  loss_aggregation: token-mean
  loss_scale_tokens: null
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: 3.0
  value_clip: 0.5
  gamma: 1.0
  lam: 1.0
  entropy_coef: 0.0
  kl_loss_coef: 0.0
  kl_loss_estimator: k3
  kl_reward_coef: 0.0
  kl_reward_estimator: k1
  kl_target: null
  kl_horizon_sequences: 10000
  correction: auto
  correction_cap: 2.0
  truncated: keep
  truncated_penalty: 1.0
  critic_only_steps: 0
  refill_rounds: 0
  refill_by: acc
  beta: 0.1
  label_smoothing: 0.0

actor:
  lr: ${x10_with_lora:1.0e-6}
  lr_schedule: constant
  warmup_steps: 0
  warmup_share: 0.0
  min_lr_ratio: 0.0
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.01
  max_grad_norm: 1.0
  rows_per_update: null
  epochs_per_step: 1
  tokens_per_micro_batch: auto
  activation_checkpointing: auto

critic:
  lr: ${x10_with_lora:1.0e-5}
  lr_schedule: constant
  warmup_steps: 0
  warmup_share: 0.0
  min_lr_ratio: 0.0
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.01
  max_grad_norm: 1.0
  rows_per_update: ${actor.rows_per_update}
  epochs_per_step: ${actor.epochs_per_step}
  tokens_per_micro_batch: ${actor.tokens_per_micro_batch}
  activation_checkpointing: ${actor.activation_checkpointing}
  model:
    path: null
    revision: null

reference:
  model:
    path: null
    revision: null

cluster:
  launcher: ray
  address: null
  device: auto
  nodes: 1
  devices_per_node: null
  label_selector: {}
  device_memory_gib: null
  offload: auto
  sharding: full
  pools: {}
  start_timeout_s: 120.0
  heartbeat_timeout_s: 120.0
  stall_timeout_s: 600.0
  min_nodes: null
  optimize_device_cache: null
  force_compile: false
  peak_tflops: null

run:
  dir: null
  steps: null
  epochs: null
  seed: 0
  val_every: 0
  val_before_train: true
  save_every: auto
  keep_checkpoints: 2
  keep_best: false
  export_every: 0
  resume_from: null
  time_limit_s: null
  max_restarts: 3
  dump_rollouts: false
  plugins: []
  callbacks: []
  trackers: []
  project: windlass
  name: null
  profile_steps: []
  max_skipped_updates: 3

hydra:
  output_subdir: null
  job:
    name: windlass
    chdir: false
  run:
    dir: .
  sweep:
    dir: outputs/sweep_${now:%Y-%m-%d_%H-%M-%S}
    subdir: .
