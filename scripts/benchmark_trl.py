"""TRL's side of the benchmark. Usage: benchmark_trl.py MODEL ROWS.jsonl FOLDER DTYPE DEVICE SEQUENCES_PER_MICRO_BATCH

It writes FOLDER/metrics.jsonl with the two metrics that the benchmark reads, under Windlass's names.
"""

import json
import sys
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import benchmark_workload as workload
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Recorder(TrainerCallback):
    def __init__(self, file: Path) -> None:
        self._file = file

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._start = time.perf_counter()

    def reward(self, completions: list[Any], completion_ids: list[list[int]], **_: Any) -> list[float]:
        self._mean_tokens = fmean(map(len, completion_ids))
        return [workload.reward(messages[0]["content"]) for messages in completions]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        line = {"timing_s/step": time.perf_counter() - self._start, "response_length/mean": self._mean_tokens}
        with self._file.open("a") as file:
            print(json.dumps(line), file=file)


def main(model: str, rows_file: str, folder: str, dtype: str, device: str, micro_batch: str) -> None:
    questions = [json.loads(line)["prompt"] for line in Path(rows_file).read_text().splitlines()]
    config = GRPOConfig(
        output_dir=folder,
        model_init_kwargs={"dtype": "float32"},  # the master weights
        bf16=dtype == "bf16",
        use_cpu=device == "cpu",
        gradient_checkpointing=False,
        per_device_train_batch_size=int(micro_batch),
        gradient_accumulation_steps=workload.ROWS_PER_STEP * workload.SAMPLES_PER_PROMPT // int(micro_batch),
        num_generations=workload.SAMPLES_PER_PROMPT,
        max_completion_length=workload.MAX_NEW_TOKENS,
        beta=workload.KL_LOSS_COEF,
        learning_rate=workload.LR,
        lr_scheduler_type="constant",
        num_train_epochs=1,
        shuffle_dataset=False,
        save_strategy="no",
        report_to="none",
    )
    recorder = Recorder(Path(folder, "metrics.jsonl"))
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": question}]} for question in questions])
    GRPOTrainer(
        model=model, reward_funcs=recorder.reward, args=config, train_dataset=rows, callbacks=[recorder]
    ).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
