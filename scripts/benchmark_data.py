"""Measure the time and memory up to the end of the first step, for many GSM8K-sized rows, cold and cached.

The tokenizer and the chat template are a real model's. The model itself is tiny, so that the data is what is measured.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

import transformers
from benchmark_process import run_python
from benchmark_workload import MODEL

from framework.errors import InputError
from framework.models.sources import find_model, quiet_transformers

_WORDS = (
    "the a of to and in for each how many much does he she they has buys sells every day week hours minutes dollars "
    "apples books students total more than twice half left after before costs earns friends boxes remaining percent"
)


def write_rows(file: Path, count: int) -> None:
    """Write random rows of GSM8K's size, whose questions have about 235 characters and solutions about 285."""
    rng, words = random.Random(0), [*_WORDS.split(), *map(str, range(2, 100, 13))]
    with file.open("w") as output:
        for number in range(count):
            question, solution = (" ".join(rng.choices(words, k=rng.randint(20, most))) for most in (71, 90))
            print(json.dumps({"question": f"{question} {number}?", "answer": f"{solution}\n#### 7"}), file=output)


def save_tiny_model(folder: Path, name: str) -> None:
    tokenizer = find_model("--model", name, weights=False).tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--recipe", choices=["grpo", "sft"], default="grpo")
    parser.add_argument("--model", default=MODEL, help="whose tokenizer and chat template are used")
    arguments = parser.parse_args()
    quiet_transformers()
    save_tiny_model(model := scratch / "model", arguments.model)
    file, cache = scratch / "rows.jsonl", scratch / "cache"
    settings = [f"recipe={arguments.recipe}", f"model.path={model}", f"data.train_files={file}"]
    settings += [f"data.cache_dir={cache}", "cluster.launcher=inline", "data.rows_per_step=2", "run.steps=1"]
    if arguments.recipe == "grpo":
        settings += ["reward.function=gsm8k", "rollout.max_new_tokens=8"]
    for rows in arguments.rows:
        write_rows(file, rows)
        for start in ("cold", "cached"):
            folder = scratch / f"{start}_{rows}"
            cost = run_python(["-m", "trainer", *settings, f"run.dir={folder}/run"], folder)
            print(f"{rows:>9,} rows, {start:<6}: {cost.seconds:4.0f} s, {cost.resident_gib:.2f} GiB", flush=True)
        cache_bytes = sum(stored.stat().st_size for stored in cache.glob("*/*"))
        print(f"{'':>9} The file has {file.stat().st_size / 2**20:.0f} MiB, the cache {cache_bytes / 2**20:.0f} MiB.")
        shutil.rmtree(cache)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        try:
            main(Path(name))
        except (InputError, OSError) as error:
            sys.exit(f"Error: {error}")
