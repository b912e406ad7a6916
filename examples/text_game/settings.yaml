recipe: grpo
model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  dtype: fp32  # bf16 would round away much of so short a run
agent:
  environment: game.py:GuessTheNumber
data:  # there are no training files, since the game makes its own tasks
  val_files: generated:episodes-held-out
  rows_per_step: 4  # games in each step
rollout:
  samples_per_prompt: 8
  max_new_tokens: 64  # for the whole episode, hints included
  stop: ["\n", "."]  # ends a turn, so that one wordy turn does not use up the episode
actor:
  lr: 2.0e-5
  lr_schedule: linear
run:
  steps: 20
  save_every: 0
