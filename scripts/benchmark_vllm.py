"""Time vLLM on its own, sampling for the `grpo` workload.

Usage: benchmark_vllm.py VARIANT MODEL ROWS.jsonl FOLDER DTYPE

The variant is `compiled` or `eager`.
"""

import json
import sys
import time
from pathlib import Path

from benchmark_workload import WORKLOADS
from vllm import LLM, SamplingParams


def main(variant: str, model: str, file: str, folder: str, dtype: str) -> None:
    work, prompts = WORKLOADS["grpo"], [json.loads(line)["prompt"] for line in Path(file).read_text().splitlines()]
    kind = "bfloat16" if dtype == "bf16" else "float32"
    llm = LLM(model, dtype=kind, max_model_len=1024, enforce_eager=variant == "eager", generation_config="vllm")
    params = SamplingParams(n=work.samples, max_tokens=work.new_tokens, logprobs=0, detokenize=False)
    for first in range(0, len(prompts), work.rows):
        start = time.perf_counter()
        outputs = llm.chat(prompts[first : first + work.rows], params, use_tqdm=False)
        tokens = sum(len(sample.token_ids) for output in outputs for sample in output.outputs)
        with Path(folder, "metrics.jsonl").open("a") as metrics:
            print(json.dumps({"timing_s/step": time.perf_counter() - start, "tokens": tokens}), file=metrics)


if __name__ == "__main__":
    main(*sys.argv[1:])
