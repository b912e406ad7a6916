recipe: grpo
model:
  dtype: fp32  # bf16 would round away much of so short a run
agent:
  tools: [directory.py:lookup]
  max_turns: 2  # a call, and then the reply
data:
  train_files: train.jsonl
  val_files: test.jsonl
  rows_per_step: 4
rollout:
  samples_per_prompt: 8
  max_new_tokens: 112  # for the whole episode: the call, its result and the reply
reward:
  function: directory.py:correct
actor:
  lr: 2.0e-5
  lr_schedule: linear
run:
  steps: 16
  save_every: 0
