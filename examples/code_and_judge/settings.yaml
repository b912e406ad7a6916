recipe: grpo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: fp32  # bf16 would round away much of so short a run
data:
  train_files: tasks.jsonl
  val_share: 0.25
  rows_per_step: 2
rollout:
  samples_per_prompt: 8
  max_new_tokens: 128
  stop: ["\n```\n"]  # ends a response after its first block of code, since the reward runs the last
reward:
  function: code
  kwargs:
    partial_credit: true  # the score is the share of the tests that pass
    timeout_s: 2
actor:
  lr: 1.0e-5
run:
  steps: 8
  save_every: 0
