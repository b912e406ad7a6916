# Every setting with its default. framework/settings/schema.py holds the types and limits.
# ${x10_with_lora:N} is N, or 10 N where LoRA is on.
defaults:
  - _self_
  - recipe: grpo
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

model:
  path: null                    # a Hub name or a folder
  revision: null                # of a Hub name: a branch, tag or commit; null: main, as the run first found it
  dtype: auto                   # of the computation: auto (bf16 where the device has it), bf16, fp32
  export_dtype: source          # of the trained model: source (that of model.path), fp32 (exact)
  chat_template: null           # null: the model's own; a .jinja file; the template itself; none: plain text
  chat_template_kwargs: {}      # passed to the template, such as enable_thinking
  max_position_embeddings: null # another context for a model with rotary positions; null: as in its config
  trust_remote_code: false      # run code that comes with a model; applies to every model of the run
  fast_path: true               # false: always use the model's own padded forward pass and `generate`
  compile: auto                 # torch.compile for the blocks; auto: on CUDA and XPU, from 100M parameters
  lora:                         # for the actor and the critic
    rank: 0                     # 0: train all weights
    alpha: null                 # null: 32
    target_modules: null        # names such as [q_proj,v_proj]; null: every linear layer but the head
    path: null                  # a peft adapter to continue from, with its own rank, alpha and targets
    revision: null

data:
  train_files: null             # a file, a folder, a pattern, hub:OWNER/NAME[:CONFIG][@SPLIT], or a list of these
  val_files: null
  val_share: 0.0                # without val_files: the share of the prompts that is held out
  revision: null                # of the Hub data set; with several, {OWNER/NAME: REVISION}
  weights: []                   # for each entry of train_files, its share of the rows that are trained
  max_rows: null                # train on at most so many rows
  max_val_rows: null
  rows_per_step: 32
  max_prompt_tokens: 1024       # online recipes
  long_prompts: error           # error, drop, or truncate (keeps the end)
  max_tokens: 1024              # offline recipes: of a prompt with its response, or of a packed row
  long_rows: truncate           # truncate (keeps the beginning), drop, error
  max_row_mib: 16.0             # a larger row is refused
  shuffle: true                 # anew in each epoch
  system_prompt: null           # for rows without a system message of their own
  special_tokens_as_text: false # true: a message that spells a special token is encoded as ordinary text
  transform: null               # file.py:name or package.module:name, a function that reshapes or filters each row
  text_documents: file          # pretrain: a text file is one document (file), or holds one per line (line)
  cache_dir: null               # for the rows and their tokens; null: $WINDLASS_CACHE_DIR, or ~/.cache/windlass
  columns:                      # null: recognise the column by its name; a.b reaches into an object
    prompt: null
    messages: null
    answer: null
    response: null
    chosen: null
    rejected: null
    text: null
    enable_thinking: null

rollout:
  backend: auto                 # native, vllm; auto: vLLM on an accelerator, if it is installed
  samples_per_prompt: 8
  max_new_tokens: 512
  temperature: 1.0
  top_p: 1.0
  top_k: 0                      # 0: off
  stop: []                      # strings that end a response, and stay in it
  cache_gib: auto               # for the KV cache, per device; auto: for a step's sequences, or as many as fit
  tensor_parallel_size: 1       # vLLM: devices per replica
  vllm: {}                      # further arguments of vLLM's engine, such as enforce_eager
  max_staleness: 0              # 1: sample the next step while this one trains; needs a pool of its own
  max_log_prob_difference: 0.15 # mean, between sampler and actor with the same weights; more ends the run

val:
  samples_per_prompt: 1
  temperature: 0.0              # 0: greedy
  top_p: null                   # null: rollout.top_p, and likewise below
  top_k: null
  max_new_tokens: null

reward:
  function: null                # a built-in, file.py:name or package.module:name; with no reward, data_source picks
  weight: 1.0
  kwargs: {}                    # further arguments of the function
  functions: null               # more to add: a list of functions, or NAME: {function: ..., weight: 1.0, kwargs: {}}
  timeout_s: 60.0               # for one sample
  on_error: stop                # stop, or skip the sample and count it
  max_failed_steps: null        # this many steps in a row without any score end the run; null: run.max_skipped_updates
  retries: 0                    # further calls for a sample on which a function raised
  retry_pause_s: 1.0            # before the first of them; each later pause is twice as long
  keep_special_tokens: false    # true: your functions see special tokens, except end and pad tokens
  processes: 2                  # for each function; a plain one runs one call in each
  concurrency: 32               # calls of an async function that run at once
  overlong_tokens: 0            # the last so many before rollout.max_new_tokens cost ever more of the penalty
  overlong_penalty: 1.0
  model:
    path: null                  # a sequence-classification model
    revision: null
    label: null                 # name or index; needed when the model has several
    output: logit               # logit, probability, standardised (by the scale that recipe=reward_model stored)
    weight: 1.0
    tokens_per_micro_batch: auto

algorithm:
  objective: rl                 # rl, pretrain, sft, reward_model, dpo; the recipe sets it
  advantage: grpo               # grpo, dr_grpo, rloo, reinforce_pp, reinforce_pp_baseline, remax, gae, file.py:name
  loss: ppo                     # ppo, gspo, cispo, file.py:name; dpo has sigmoid and ipo
  loss_aggregation: token-mean  # token-mean, token-sum, seq-mean-token-mean, seq-mean-token-sum, or that with -norm
  loss_scale_tokens: null       # what -norm divides by; null: the length limit
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: 3.0
  value_clip: 0.5
  gamma: 1.0
  lam: 1.0
  entropy_coef: 0.0
  kl_loss_coef: 0.0
  kl_loss_estimator: k3         # k1, k2, k3, abs; with a + after it, the gradient is k2's
  kl_reward_coef: 0.0
  kl_reward_estimator: k1
  kl_target: null               # per token; makes kl_reward_coef adaptive
  kl_horizon_sequences: 10000
  correction: auto              # importance weights for the sampler: none, token, sequence; auto: token with
  correction_cap: 2.0           # vLLM or staleness. The cap is the largest weight
  truncated: keep               # a response cut off at max_new_tokens: keep, mask, penalise
  truncated_penalty: 1.0
  critic_only_steps: 0          # first steps in which the actor waits for the critic
  refill_rounds: 0              # how often a step may draw more rows, for groups whose samples all score alike
  refill_by: acc                # a field of the reward function; acc defaults to the score before the overlong penalty
  beta: 0.1                     # dpo: how closely the policy is held to the reference
  label_smoothing: 0.0          # dpo and reward_model: the share of labels taken to be wrong

actor:
  lr: ${x10_with_lora:1.0e-6}
  lr_schedule: constant         # after the warm-up: constant, linear, cosine
  warmup_steps: 0
  warmup_share: 0.0             # of the run's steps, if warmup_steps is 0
  min_lr_ratio: 0.0             # the share of lr that linear and cosine head for
  betas: [0.9, 0.999]
  weight_decay: 0.01
  max_grad_norm: 1.0            # null: no clipping
  rows_per_update: null         # null: the whole step
  epochs_per_step: 1
  tokens_per_micro_batch: auto  # per device; the reference uses it too; auto: the fastest that fits
  activation_checkpointing: auto

critic:
  model:
    path: null                  # null: model.path
    revision: null
  lr: ${x10_with_lora:1.0e-5}
  lr_schedule: constant
  warmup_steps: 0
  warmup_share: 0.0
  min_lr_ratio: 0.0
  betas: [0.9, 0.999]
  weight_decay: 0.01
  max_grad_norm: 1.0
  rows_per_update: ${actor.rows_per_update}
  epochs_per_step: ${actor.epochs_per_step}
  tokens_per_micro_batch: ${actor.tokens_per_micro_batch}
  activation_checkpointing: ${actor.activation_checkpointing}

reference:
  model:
    path: null                  # null: the model as the run found it
    revision: null

cluster:
  launcher: ray                 # ray, inline (one process, no Ray)
  address: null                 # null: the Ray job's cluster, or RAY_ADDRESS, else a private Ray on this machine
  device: auto                  # auto, cpu, cuda, xpu, npu
  nodes: 1                      # of the actor's pool
  devices_per_node: null        # on CPU: processes; null: all of a node's accelerators, or 1
  label_selector: {}            # Ray labels that the pool's nodes must have, such as {ray.io/accelerator-type: H100}
  device_memory_gib: null       # for `plan`, of a device that isn't here; in a run, the most to use; null: what it has
  offload: auto                 # keep weights and optimizer state on the host while they are idle
  sharding: full                # full: over all of a pool's devices; hybrid: within each node, with a copy per node
  pools: {}                     # further pools, as NAME: {roles: [...], nodes: 1, devices_per_node: 1, label_selector: {}}
  start_timeout_s: 120.0        # how long to wait for the nodes, and for each stage of the workers' start
  heartbeat_timeout_s: 120.0    # a worker that gives no sign of life for this long counts as lost
  stall_timeout_s: 600.0        # so does one that has work, and finishes no pass or decoding round for this long
  min_nodes: null               # how few nodes a restart may go on with; null: it needs them all
  optimize_device_cache: null   # true: free the allocator's cache after each phase; null: false
  optimize_cuda_cache: null     # deprecated spellings of optimize_device_cache
  optimize_xpu_cache: null
  force_compile: false          # leave torch.compile on where the device's record turns it off
  peak_tflops: null             # of one device; null: from its record, or on the CPU measured

run:
  dir: null                     # null: a new directory under outputs/; one that holds this run resumes it
  steps: null                   # with epochs too, whichever ends first; with neither, one epoch
  epochs: null
  seed: 0
  val_every: 0                  # in steps; validation also runs after the last
  val_before_train: true
  save_every: auto              # in steps, and after the last; auto: every 10 minutes; 0: only when stopped early
  keep_checkpoints: 2           # the newest; null: all
  keep_best: false              # also save and keep the step with the best validation
  export_every: 0               # in steps: also export the model during the run; 0: only at its end
  resume_from: null             # a checkpoint, or a run directory, from which a new run starts
  time_limit_s: null            # save and exit with status 75 before a step that would overrun it
  max_restarts: 3               # after lost workers, without a newer checkpoint in between
  dump_rollouts: false
  plugins: []                   # modules to import first, such as one that registers a device
  callbacks: []                 # file.py:Name, each a subclass of windlass.Callback
  trackers: []                  # tensorboard, wandb, mlflow
  project: windlass             # for wandb and mlflow, as is the name
  name: null                    # null: that of the run directory
  profile_steps: []             # for which to write a trace of torch's profiler
  max_skipped_updates: 3        # this many gradients in a row that are not finite end the run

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
  help:
    template: |
      Windlass: RL post-training of language models.

      Usage: python -m trainer [COMMAND] [recipe=NAME] [key=value ...]     (or: windlass ...)

      Without a command, it trains. The commands take a run's settings:
        plan [--json]     predict from the models' configs whether the run fits in memory
        inspect [--json]  show what the model will see of the data
        eval [--json]     run the recipe's validation without training, and save the results
        prepare           fetch the models and check the data, so that the run needs no network
        doctor [--json]   check the nodes, devices and collectives that the run would use

      export CHECKPOINT FOLDER  write a checkpoint's model to FOLDER/model, in one process
      report RUN...             write one page with the runs' curves, times, settings and samples
      compare RUN BASELINE...   say whether the reward and KL curves agree; exits with 1 if not

      $APP_CONFIG_GROUPS
      Settings:

      $CONFIG
      --cfg job prints the settings, --multirun sweeps, and --hydra-help lists the other flags.
