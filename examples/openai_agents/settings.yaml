recipe: grpo
model:
  dtype: fp32  # bf16 would round away much of so short a run
agent:
  program: program.py:run
data:
  train_files: train.jsonl
  val_files: test.jsonl
  rows_per_step: 4
rollout:
  samples_per_prompt: 8
  max_new_tokens: 36  # for each of the program's calls
actor:
  lr: 2.0e-5
  lr_schedule: linear
run:
  steps: 16
  save_every: 0
