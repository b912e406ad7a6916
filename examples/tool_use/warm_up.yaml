recipe: sft
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: fp32
data:
  train_files: warm_up.jsonl
  rows_per_step: 6
actor:
  lr: 3.0e-4
run:
  save_every: 0  # the run is too short to need checkpoints
