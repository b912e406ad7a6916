# The fate of each of verl's keys. trainer/verl/translate.py applies it, and docs/migrating.md explains it.
# ACTOR, REF, ROLLOUT and MODEL stand for those groups of actor_rollout_ref. {a,b} lists names, and * is any ending.

# The beginning of an older key, and its current one. The first that fits counts.
older:
  critic.model.fsdp_config.: critic.fsdp.
  custom_reward_function.: reward.custom_reward_function.
  sandbox_fusion.: reward.sandbox_fusion.
  reward_model.reward_manager: reward.reward_manager.name
  reward_model.num_workers: reward.num_workers
  reward_model.reward_kwargs.: reward.reward_kwargs.
  reward_model.overlong_buffer.: reward.reward_kwargs.overlong_buffer_cfg.
  reward_model.sandbox_fusion.: reward.sandbox_fusion.
  reward_model.model.path: reward.reward_model.model_path
  reward_model.: reward.reward_model.
  ACTOR.grad_clip: ACTOR.optim.clip_grad
  critic.grad_clip: critic.optim.clip_grad
  ACTOR.optim.warmup_style: ACTOR.optim.lr_scheduler_type
  critic.optim.warmup_style: critic.optim.lr_scheduler_type
  ROLLOUT.multi_turn.max_turns: ROLLOUT.multi_turn.max_assistant_turns
  ray_init.: ray_kwargs.ray_init.

# The same for the SFT trainer's keys, which become those of the PPO trainer that mean the same.
sft_older:
  model.partial_pretrain: MODEL.path
  model.{strategy,fsdp_config.*}: ACTOR.strategy
  model.: MODEL.
  optim.{lr_scheduler,warmup_style}: ACTOR.optim.lr_scheduler_type
  optim.warmup_steps_ratio: ACTOR.optim.lr_warmup_steps_ratio
  optim.: ACTOR.optim.
  engine.: ACTOR.fsdp_config.
  checkpoint.: ACTOR.checkpoint.
  trainer.checkpoint.: ACTOR.checkpoint.
  data.multiturn.messages_key: data.messages_key
  data.multiturn.enable_thinking_key: data.enable_thinking_key
  data.chat_template: MODEL.custom_chat_template
  trainer.seed: data.seed
  trainer.max_ckpt_to_keep: trainer.max_actor_ckpt_to_keep

# Translated as they are: our key, and verl's default where it may differ from ours.
renamed:
  MODEL.path: [model.path]
  MODEL.trust_remote_code: [model.trust_remote_code]
  MODEL.custom_chat_template: [model.chat_template]
  MODEL.override_config.max_position_embeddings: [model.max_position_embeddings]
  MODEL.lora_rank: [model.lora.rank]
  MODEL.lora_adapter_path: [model.lora.path]
  ACTOR.optim.lr: [actor.lr, 1.0e-6]
  ACTOR.optim.weight_decay: [actor.weight_decay]
  ACTOR.optim.betas: [actor.betas]
  ACTOR.optim.clip_grad: [actor.max_grad_norm]
  ACTOR.optim.lr_scheduler_type: [actor.lr_schedule, constant]
  ACTOR.optim.lr_warmup_steps_ratio: [actor.warmup_share]
  ACTOR.optim.min_lr_ratio: [actor.min_lr_ratio]
  data.train_batch_size: [data.rows_per_step, 1024]
  data.seed: [run.seed]
  data.apply_chat_template_kwargs.*: [model.chat_template_kwargs.*]
  trainer.total_epochs: [run.epochs, 30]
  trainer.total_training_steps: [run.steps]
  trainer.max_actor_ckpt_to_keep: [run.keep_checkpoints, null]
  trainer.nnodes: [cluster.nodes]
  trainer.n_gpus_per_node: [cluster.devices_per_node]
  trainer.device: [cluster.device]
online_renamed:
  ACTOR.ppo_mini_batch_size: [actor.rows_per_update, 256]
  ACTOR.ppo_epochs: [actor.epochs_per_step]
  ACTOR.clip_ratio_c: [algorithm.dual_clip]
  ACTOR.entropy_coeff: [algorithm.entropy_coef]
  ACTOR.loss_scale_factor: [algorithm.loss_scale_tokens]
  ROLLOUT.n: [rollout.samples_per_prompt, 1]
  ROLLOUT.temperature: [rollout.temperature]
  ROLLOUT.top_p: [rollout.top_p]
  ROLLOUT.top_k: [rollout.top_k]
  ROLLOUT.val_kwargs.n: [val.samples_per_prompt]
  ROLLOUT.val_kwargs.top_p: [val.top_p, 1.0]
  ROLLOUT.val_kwargs.top_k: [val.top_k, -1]
  critic.optim.lr: [critic.lr, 1.0e-5]
  critic.optim.weight_decay: [critic.weight_decay]
  critic.optim.betas: [critic.betas]
  critic.optim.clip_grad: [critic.max_grad_norm]
  critic.optim.lr_scheduler_type: [critic.lr_schedule]
  critic.optim.lr_warmup_steps_ratio: [critic.warmup_share]
  critic.optim.min_lr_ratio: [critic.min_lr_ratio]
  critic.ppo_mini_batch_size: [critic.rows_per_update]
  critic.ppo_epochs: [critic.epochs_per_step]
  critic.cliprange_value: [algorithm.value_clip]
  algorithm.rollout_correction.rollout_is_threshold: [algorithm.correction_cap]
  data.max_prompt_length: [data.max_prompt_tokens, 512]
  data.max_response_length: [rollout.max_new_tokens, 512]
  reward.num_workers: [reward.processes]
  reward.custom_reward_function.reward_kwargs.*: [reward.kwargs.*]
  reward.reward_kwargs.*: [reward.kwargs.*]
  trainer.val_before_train: [run.val_before_train]
sft_renamed:
  ACTOR.optim.lr: [actor.lr, 1.0e-3]
  data.train_batch_size: [data.rows_per_step, 256]
  data.max_length: [data.max_tokens]
  data.messages_key: [data.columns.messages]
  data.seed: [run.seed, 1]
  trainer.total_epochs: [run.epochs, 4]

# verl's former SFT trainer had defaults of its own. They apply to a command with one of the keys that only it had.
former_sft:
  keys:
    - model.{partial_pretrain,strategy,fsdp_config.*}
    - data.{prompt_key,response_key,multiturn.*}
    - optim.{lr_scheduler,warmup_steps_ratio}
  defaults: {actor.lr: 1.0e-5, actor.lr_schedule: cosine, actor.warmup_share: 0.1, actor.betas: [0.9, 0.95]}

# Translated together with others, by the functions of rules.py and agents.py. These are verl's defaults.
combined:
  MODEL.lora_rank: 0
  MODEL.lora_adapter_path: null
  MODEL.lora_alpha: 16
  MODEL.target_modules: all-linear
  ACTOR.optim.lr_warmup_steps: -1
  data.truncation: error
  data.prompt_key: null
  data.enable_thinking_key: enable_thinking
  data.{train,val}_max_samples: -1
  ACTOR.checkpoint.save_contents: [model, optimizer, extra]
  trainer.{save_freq,test_freq}: -1
  trainer.project_name: verl_examples
  trainer.experiment_name: gsm8k
  trainer.{default_local_dir,resume_from_path}: null
  trainer.resume_mode: auto
  trainer.logger: null          # verl's includes wandb, but nothing is sent out unasked
online_combined:
  ACTOR.clip_ratio{,_low,_high}: 0.2
  ACTOR.policy_loss.loss_mode: vanilla
  ACTOR.loss_agg_mode: token-mean
  ACTOR.use_kl_loss: false
  ACTOR.kl_loss_coef: 0.001
  ACTOR.kl_loss_type: low_var_kl
  ROLLOUT.tensor_model_parallel_size: 1
  ROLLOUT.response_length: null
  ROLLOUT.val_kwargs.do_sample: false
  ROLLOUT.val_kwargs.temperature: 0
  ROLLOUT.multi_turn.{tool_config_path,function_tool_path,max_assistant_turns,max_user_turns}: null
  ROLLOUT.multi_turn.max_parallel_calls: 1
  ROLLOUT.multi_turn.max_tool_response_length: 256
  ROLLOUT.multi_turn.tool_response_truncate_side: middle
  ROLLOUT.multi_turn.format: hermes
  ROLLOUT.agent.default_agent_loop: single_turn_agent
  algorithm.adv_estimator: gae
  algorithm.norm_adv_by_std_in_grpo: true
  algorithm.use_kl_in_reward: false
  algorithm.kl_penalty: kl
  algorithm.kl_ctrl.type: fixed
  algorithm.kl_ctrl.kl_coef: 0.001
  algorithm.kl_ctrl.target_kl: 0.1
  algorithm.kl_ctrl.horizon: 10000
  algorithm.rollout_correction.rollout_is: null
  algorithm.filter_groups.enable: false
  algorithm.filter_groups.metric: null
  algorithm.filter_groups.max_num_gen_batches: 0
  critic.{enable,loss_agg_mode}: null
  critic.model.lora_rank: 0
  critic.optim.lr_warmup_steps: -1
  data.filter_overlong_prompts: false
  data.max_response_length: 512
  reward.custom_reward_function.path: null
  reward.custom_reward_function.name: compute_score
  reward.reward_manager.name: naive
  reward.reward_model.enable: false
  reward.reward_model.model_path: null
  reward.reward_kwargs.max_resp_len: null
  reward.reward_kwargs.overlong_buffer_cfg.enable: false
  reward.reward_kwargs.overlong_buffer_cfg.len: 0
  reward.reward_kwargs.overlong_buffer_cfg.penalty_factor: 0.0
  trainer.critic_warmup: 0
  trainer.{rollout,validation}_data_dir: null
  trainer.val_only: false
sft_combined:
  trainer.project_name: gsm8k-sft
  trainer.experiment_name: test
  data.{response_key,prompt_dict_keys,response_dict_keys}: null

# What Windlass lacks. Each key is without effect at the values listed, and refused at any other.
refused:
  images, video or audio:
    data.{image,video,audio}_key: [null]
  verl's classes for agent loops (give a loop of your own as agent.program):
    ROLLOUT.agent.{agent_loop_config_path,agent_loop_manager_class}: [null]
    ROLLOUT.agent.custom_async_server.{path,name}: [null]
    ROLLOUT.multi_turn.completion_callback: [null]
  verl's interactions (give a class with reset and step as agent.environment):
    ROLLOUT.multi_turn.interaction_config_path: [null]
  a client for Sandbox Fusion (reward.function=code runs tests in a local sandbox):
    reward.sandbox_fusion.url: [null]
  distillation:
    distillation.enabled: [false]
  classes of verl's to replace (data.transform reshapes rows):
    data.{custom_cls,datagen}.{path,name}: [null]
    data.sampler.class_{name,path}: [null]
    trainer.v1.sampler.custom_sampler.{path,name}: [null]
    reward.{reward_manager.module.path,reward_model.reward_loop_module_path}: [null]
    "{MODEL,critic.model,reward.reward_model.model}.external_lib": [null]
  such columns:
    data.reward_fn_key: [data_source]
    data.{,multiturn.}tools_key: [tools]
    data.enable_thinking_default: [none, null]
  a tokenizer or config apart from the model's folder:
    "{MODEL,critic.model}.{hf_config_path,tokenizer_path}": [null]
    data.tokenizer: [null]
  changes to the model's config (make them in a copy of its folder):
    "{MODEL,critic.model}.override_config.*": [0, null]
  such LoRA settings (see model.lora):
    "{MODEL,critic.model}.exclude_modules": [null]
    "{MODEL,critic.model}.lora.{rank,dropout,adapter_path}": [0, null]
    critic.model.lora_adapter_path: [null]
  such an optimizer:
    "{ACTOR,critic}.optim.optimizer": [AdamW]
    "{ACTOR,critic}.optim.override_optimizer_config{,.*}": [null]
    "{ACTOR,critic}.optim.num_cycles": [0.5]
    "{ACTOR,critic}.optim.min_lr": [0]
    "{ACTOR,critic}.optim.{lr_decay_style,weight_decay_incr_style}": [constant]
  quantised training or sampling:
    "{ACTOR,ROLLOUT,ACTOR.fsdp_config,REF.fsdp_config,critic.fsdp}.qat.enable": [false]
    ROLLOUT.quantization: [null]
  multi-token prediction or replayed routing:
    "{MODEL,critic.model,ROLLOUT}.mtp.enable": [false]
    "{ACTOR,REF}.router_replay.mode": [disabled]
    ROLLOUT.enable_rollout_routing_replay: [false]
  such sampling:
    ROLLOUT.do_sample: [true]
    ROLLOUT.ignore_eos: [false]
    ROLLOUT.over_sample_rate: [0]
    skip.{rollout,rollout_tq,async_rollout}.enable: [false]
  asynchronous trainers (rollout.max_staleness=1 samples one step ahead):
    trainer.v1.trainer_mode: [sync]
  such a correction (it has truncated importance weights):
    algorithm.rollout_correction.{bypass_mode,rollout_is_batch_normalize,use_policy_gradient}: [false]
    algorithm.rollout_correction: [null]
    algorithm.rollout_correction.{rollout_rs,rollout_token_veto_threshold}: [null]
  PF-PPO:
    algorithm.use_pf_ppo: [false]
  a divisor of the critic's own:
    critic.loss_scale_factor: [null]
  HDFS:
    trainer.default_hdfs_dir: [null]

# They tune verl's own machinery, or belong to a feature that is refused when it is switched on.
without_effect:
  - "{ACTOR,REF,critic,reward.reward_model}.{strategy,use_dynamic_bsz,use_torch_compile,ulysses_sequence_parallel_size}"
  - "{ACTOR,REF}.{entropy_checkpointing,entropy_from_logits_with_chunking,entropy_from_logits_chunk_size,pad_to_length}"
  - "{ACTOR,critic}.{ppo_micro_batch_size,ppo_micro_batch_size_per_gpu,ppo_max_token_len_per_gpu,shuffle,data_loader_seed}"
  - "{REF,ROLLOUT}.log_prob_{micro_batch_size,micro_batch_size_per_gpu,use_dynamic_bsz,max_token_len_per_gpu}"
  - "{critic,reward.reward_model}.forward_{micro_batch_size,micro_batch_size_per_gpu,max_token_len_per_gpu}"
  - "{ACTOR,REF,critic}.{rollout_n,model_engine,megatron.*,veomni.*,torchtitan.*}"
  - "{ACTOR,critic}.checkpoint.{load_contents,async_save,strict}"
  - critic.checkpoint.save_contents
  - "{ACTOR,critic}.optim.override_optimizer_config.{optimizer_offload_fraction,optimizer_cpu_offload,\
    overlap_cpu_optimizer_d2h_h2d,use_precision_aware_optimizer}"
  - "{ACTOR,critic}.optim.{optimizer_impl,total_training_steps,zero_indexed_step}"
  - "{ACTOR.fsdp_config,REF.fsdp_config,critic.fsdp,reward.reward_model.model.fsdp_config}.{param_offload,\
    optimizer_offload,grad_offload,offload_policy,reshard_after_forward,fsdp_size,forward_prefetch,forward_only,\
    model_dtype,dtype,mixed_precision.*,use_orig_params,seed,full_determinism,strategy,use_torch_compile,\
    ulysses_sequence_parallel_size,entropy_checkpointing,entropy_from_logits_with_chunking,\
    entropy_from_logits_chunk_size,pad_to_length,pad_to_length_bucket,wrap_policy.*,turbo_config.*,qat.*}"
  - "{MODEL,critic.model,reward.reward_model.model}.{use_shm,use_remove_padding,use_liger,use_fused_kernels,\
    fused_kernel_options.impl_backend,enable_gradient_checkpointing,enable_activation_offload,\
    enable_activation_offloading,tiled_mlp.*,mtp.*,lora.*,override_config.attn_implementation}"
  - "{critic.model,reward.reward_model.model,data}.trust_remote_code"
  - critic.model.{lora_alpha,target_modules,custom_chat_template}
  - ACTOR.{calculate_entropy,calculate_sum_pi_squared,use_prefix_grouper,use_fused_kernels,use_remove_padding}
  - ACTOR.{freeze_vision_tower,tau_pos,tau_neg,qat.*}
  - ACTOR.policy_loss.{tau_pos,tau_neg,clip_cov_ratio,clip_cov_lb,clip_cov_ub,kl_cov_ratio,ppo_kl_coef,dro_beta}
  - "{ACTOR,REF}.router_replay.{record_file,replay_file}"
  - ROLLOUT.{name,mode,nnodes,n_gpus_per_node,dtype,seed,full_determinism,prompt_length,logprobs_mode}
  - ROLLOUT.{gpu_memory_utilization,enforce_eager,cudagraph_capture_sizes,free_cache_engine,multi_stage_wake_up}
  - ROLLOUT.{data_parallel_size,expert_parallel_size,pipeline_model_parallel_size,scheduling_policy,load_format}
  - ROLLOUT.{max_num_batched_tokens,max_model_len,max_num_seqs,enable_chunked_prefill,enable_prefix_caching}
  - ROLLOUT.{layered_summon,disable_log_stats,calculate_log_probs,skip_tokenizer_init,update_weights_bucket_megabytes}
  - ROLLOUT.{moe_load_balance_metrics_interval,quantization_config_file,mtp.*,qat.*}
  - ROLLOUT.{engine_kwargs,checkpoint_engine,trace,prometheus,disaggregation,server}.*
  - ROLLOUT.multi_turn.{enable,use_inference_chat_template,num_repeat_rollouts}
  - ROLLOUT.multi_turn.tokenization_sanity_check_mode
  - ROLLOUT.{sglang_rollout_mode,agent.num_workers,multi_turn._target_,agent._target_,agent.custom_async_server._target_}
  - data.{tool_config_path,function_tool_path,need_tools_kwargs}
  - actor_rollout_ref.{hybrid_engine,nccl_timeout}
  - "{ACTOR,REF,ROLLOUT,actor_rollout_ref,critic,reward.reward_model}.profiler.*"
  - "{global_profiler,profiler,trainer.npu_profile,ray_kwargs,transfer_queue,distillation,skip,trainer.v1}.*"
  - algorithm.{pf_ppo.reweight_method,pf_ppo.weight_pow,gdpo_reward_keys,filter_groups.max_inflight_gen_batches}
  - algorithm.rollout_correction.{loss_type,rollout_rs_threshold,rollout_rs_threshold_lower}
  - data.{use_shm,gen_batch_size,val_batch_size,validation_shuffle,dataloader_num_workers,num_workers}
  - data.{return_raw_chat,return_raw_input_ids,return_full_prompt,return_multi_modal_inputs,image_patch_size}
  - data.{filter_overlong_prompts_workers,mm_processor_kwargs.*,ignore_input_ids_mismatch,multiturn.enable}
  - data.{micro_batch_size,micro_batch_size_per_gpu,max_token_len_per_gpu,use_dynamic_bsz,pad_mode,balance_dp_token}
  - reward.{reward_manager.source,reward_manager.module.name,reward_kwargs.overlong_buffer_cfg.log}
  - reward.sandbox_fusion.{max_concurrent,memory_limit_mb}
  - reward.reward_model.{enable_resource_pool,n_gpus_per_node,nnodes,rollout.*,max_length,launch_reward_fn_async}
  - reward.reward_model.{micro_batch_size,micro_batch_size_per_gpu,model.input_tokenizer}
  - reward.reward_model.reward_loop_{source,class_name}
  - trainer.{balance_batch,log_val_generations,max_critic_ckpt_to_keep,del_local_ckpt_after_load,use_v1}
  - trainer.{esi_redundant_time,ray_wait_register_center_timeout,use_legacy_worker_impl,profile_steps,profile_interval}
  - "{engine,model_engine,optim,ulysses_sequence_parallel_size,use_remove_padding}"
