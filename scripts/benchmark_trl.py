"""TRL's side of the benchmark. It writes FOLDER/metrics.jsonl with each step's seconds and tokens.

Usage: benchmark_trl.py WORKLOAD VARIANT MODEL ROWS.jsonl FOLDER DTYPE DEVICE STEPS
A variant is a number of sequences per micro-batch, `packed` for SFT, or `defaults`.
"""

import json
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import benchmark_workload as workload
import torch
import transformers
import trl
from datasets import Dataset


class Recorder(transformers.TrainerCallback):
    def __init__(self, file: Path) -> None:
        self._file, self._start, self.tokens = file, time.perf_counter(), 0

    def on_step_end(self, *_: Any, **__: Any) -> None:
        with self._file.open("a") as file:
            print(json.dumps({"timing_s/step": time.perf_counter() - self._start, "tokens": self.tokens}), file=file)
        self._start, self.tokens = time.perf_counter(), 0


def grpo(work: workload.Workload, model: str, rows: list[Any], recorder: Recorder, options: dict[str, Any]) -> Any:
    def reward(completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        recorder.tokens += sum(map(len, completion_ids))
        return [workload.reward(messages[0]["content"]) for messages in completions]

    config = trl.GRPOConfig(
        model_init_kwargs={"dtype": "float32"},  # the master weights
        num_generations=work.samples,
        max_completion_length=work.new_tokens,
        beta=workload.KL_LOSS_COEF,
        shuffle_dataset=False,
        **options,
    )
    return trl.GRPOTrainer(model, reward, config, Dataset.from_list(rows), callbacks=[recorder])


def ppo(work: workload.Workload, model: str, rows: list[Any], recorder: Recorder, options: dict[str, Any]) -> Any:
    from trl.experimental.ppo import PPOConfig, PPOTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.unk_token  # the trainer needs one that is not the end token
    dtype = torch.bfloat16 if options["bf16"] else torch.float32
    policy, reference = (
        transformers.AutoModelForCausalLM.from_pretrained(model, dtype=kind) for kind in (torch.float32, dtype)
    )
    critic, scorer = (
        transformers.AutoModelForSequenceClassification.from_pretrained(model, num_labels=1, dtype=kind)
        for kind in (torch.float32, dtype)
    )
    if options["bf16"]:  # the trainer would get the old values in fp32, which takes several times as long
        critic.model.forward = torch.autocast("cpu" if options["use_cpu"] else "cuda", dtype)(critic.model.forward)
        critic.score.forward = torch.autocast("cpu" if options["use_cpu"] else "cuda", dtype)(critic.score.forward)

    def count(_: Any, arguments: Any, named: dict[str, Any]) -> None:
        is_end = named["input_ids"][:, -work.new_tokens :] == tokenizer.eos_token_id
        recorder.tokens += int((is_end.cumsum(1) - is_end.long() == 0).sum())

    reference.register_forward_pre_hook(count, with_kwargs=True)
    config = PPOConfig(
        total_episodes=options.pop("max_steps") * work.rows,
        num_ppo_epochs=1,
        response_length=work.new_tokens,
        temperature=1.0,
        stop_token="eos",
        kl_coef=workload.KL_REWARD_COEF,
        num_sample_generations=0,
        **options,
    )
    prompts = [tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"] for row in rows]
    data = Dataset.from_dict({"input_ids": prompts})
    return PPOTrainer(config, tokenizer, policy, reference, scorer, data, critic, None, data, callbacks=[recorder])


def sft(work: workload.Workload, model: str, rows: list[Any], recorder: Recorder, options: dict[str, Any]) -> Any:
    """Return TRL's SFT trainer for rows that hold token ids and assistant masks."""
    if options.get("packing"):  # keep about the same number of tokens per step
        tokens = work.rows * fmean(len(row["input_ids"]) for row in rows)
        options["gradient_accumulation_steps"] = round(tokens / workload.MAX_TOKENS)
    # Sample in order, so that TRL trains on the same rows that Windlass is timed on.
    options |= {"max_length": workload.MAX_TOKENS, "train_sampling_strategy": "sequential"}
    config = trl.SFTConfig(model_init_kwargs={"dtype": "float32"}, **options)
    trainer = trl.SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), callbacks=[recorder])
    step = trainer.training_step

    def counted(network: Any, inputs: dict[str, Any], *more: Any) -> Any:
        recorder.tokens += int((inputs["labels"] != -100).sum())
        return step(network, inputs, *more)

    trainer.training_step = counted
    return trainer


def main(name: str, variant: str, model: str, file: str, folder: str, dtype: str, device: str, steps: str) -> None:
    work, size = workload.WORKLOADS[name], int({"defaults": "8", "packed": "1"}.get(variant, variant))
    options: dict[str, Any] = {
        "output_dir": folder,
        "bf16": dtype == "bf16",
        "use_cpu": device == "cpu",
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": work.rows * work.samples // size,
        "learning_rate": workload.LR,
        "lr_scheduler_type": "constant",
        "max_steps": int(steps),
        "save_strategy": "no",
        "report_to": "none",
    }
    if variant != "defaults":
        options["gradient_checkpointing"] = False
    rows = [json.loads(line) for line in Path(file).read_text().splitlines()]
    build = {"grpo": grpo, "ppo": ppo, "sft": sft}[work.recipe]
    recorder = Recorder(Path(folder, "metrics.jsonl"))
    build(work, model, rows, recorder, options | ({"packing": True} if variant == "packed" else {})).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
