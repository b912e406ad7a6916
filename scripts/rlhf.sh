#!/usr/bin/env bash
# Classic RLHF: SFT on the demonstrations, a reward model on the pairs, then PPO on the pairs' prompts.
# Usage: rlhf.sh MODEL DEMONSTRATIONS PAIRS FOLDER [key=value ...]
# The settings go to all three stages; sft:key=value, reward_model:key=value and ppo:key=value go to one.
# The same command resumes. A stage whose model is in FOLDER already is not run again.
set -euo pipefail
if (($# < 4)); then
  sed -n '2,5s/^# //p' "${BASH_SOURCE[0]}" >&2
  exit 2
fi
model=$1 demonstrations=$2 pairs=$3 folder=$4 settings=("${@:5}")

stage() {
  local recipe=$1 own=()
  [[ -d $folder/$recipe/model ]] && return
  for setting in "${settings[@]}"; do
    case $setting in
      "$recipe":*) own+=("${setting#*:}") ;;
      sft:* | reward_model:* | ppo:*) ;;
      *) own+=("$setting") ;;
    esac
  done
  [[ " ${own[*]}" == *" data.val_files="* ]] || own=(data.val_share=0.05 "${own[@]}")
  echo "== $recipe"
  windlass "recipe=$recipe" "run.dir='$folder/$recipe'" "${@:2}" "${own[@]}"
}

stage sft "model.path='$model'" "data.train_files='$demonstrations'"
stage reward_model "model.path='$folder/sft/model'" "data.train_files='$pairs'"
stage ppo "model.path='$folder/sft/model'" "data.train_files='$pairs'" data.long_prompts=drop \
  "reward.model.path='$folder/reward_model/model'" "critic.model.path='$folder/reward_model/model'" \
  reward.model.output=standardised algorithm.kl_reward_coef=0.05 algorithm.lam=0.95
