"""Compare what `plan` predicts with the peak of real runs. docs/performance.md has the method."""

import argparse
import json
import tempfile
from pathlib import Path

from benchmark_process import run_python, timed_steps
from benchmark_workload import MODEL

from framework.models.sources import find_model

GPT2, LARGER = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-360M-Instruct"
ONLINE = "data.long_prompts=truncate reward.processes=1"
RUNS = [
    (MODEL, 1, "recipe=pretrain data.max_tokens=2048 data.rows_per_step=2"),
    (MODEL, 1, "recipe=sft data.max_tokens=256 data.rows_per_step=2 model.dtype=fp32"),
    (MODEL, 2, "recipe=sft data.max_tokens=1024 data.rows_per_step=4 actor.tokens_per_micro_batch=1024"),
    (MODEL, 1, "recipe=reward_model data.max_tokens=512 data.rows_per_step=4 actor.activation_checkpointing=true"),
    (LARGER, 1, "recipe=dpo data.max_tokens=512 data.rows_per_step=2 model.lora.rank=16"),
    (MODEL, 1, "recipe=grpo data.max_prompt_tokens=256 rollout.max_new_tokens=64 data.rows_per_step=4 "
               "algorithm.kl_loss_coef=0.01"),
    (GPT2, 1, "recipe=ppo data.max_prompt_tokens=192 rollout.max_new_tokens=32 data.rows_per_step=16"),
    (GPT2, 2, "recipe=ppo data.max_prompt_tokens=64 rollout.max_new_tokens=32 data.rows_per_step=16 "
              "algorithm.kl_reward_coef=0.05"),
    (GPT2, 1, "recipe=sft data.max_tokens=1024 data.rows_per_step=2"),
    (MODEL, 1, "recipe=pretrain data.max_tokens=1024 data.rows_per_step=1 model.lora.rank=16"),
]  # fmt: skip
REWARD = "def score(solution_str, **_):\n    return sum(map(ord, solution_str)) % 100 / 100\n"


def write_data(text: str, folder: Path) -> dict[str, Path]:
    """Write a data file for each recipe, and return the paths.

    The texts are longer than any limit above, so each is cut to the limit.
    """
    pieces = [text[first : first + 8000] for first in range(0, 64 * 8000, 8000)]
    rows = {
        "pretrain": [{"text": piece} for piece in pieces],
        "sft": [{"prompt": "Go on.", "completion": piece} for piece in pieces],
        "dpo": [{"prompt": "Go on.", "chosen": piece, "rejected": piece[2000:]} for piece in pieces],
        "ppo": [{"prompt": piece} for piece in pieces],
    }
    for name, records in rows.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    files = {name: folder / f"{name}.jsonl" for name in rows}
    return files | {"reward_model": files["dpo"], "grpo": files["ppo"]}


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a text file of at least 600 kB")
    parser.add_argument("--runs", type=int, nargs="*", default=range(len(RUNS)), help="their numbers, from 0")
    parser.add_argument("--launcher", choices=["ray", "inline"], default="ray")
    arguments = parser.parse_args()
    files = write_data(arguments.text.read_text(), scratch)
    (scratch / "reward.py").write_text(REWARD)
    print("| Model | Ranks | Settings | Predicted GiB | Measured GiB | Error |\n|---|---|---|---|---|---|")
    for number in arguments.runs:
        model, ranks, own = RUNS[number]
        recipe, folder = own.split()[0].removeprefix("recipe="), scratch / f"run_{number}"
        settings = [*own.split(), f"model.path={find_model('model', model).folder}", "model.chat_template=none"]
        settings += [f"cluster.devices_per_node={ranks}", f"cluster.launcher={arguments.launcher}", "run.steps=4"]
        settings += [f"data.train_files={files[recipe]}", f"data.cache_dir={scratch}/cache", "run.save_every=0"]
        if recipe in ("grpo", "ppo"):
            settings += [*ONLINE.split(), f"reward.function={scratch}/reward.py:score"]
        run_python(["-m", "trainer", "plan", "--json", *settings], planning := scratch / f"plan_{number}")
        printed = (planning / "log").read_text()
        predicted = json.loads(printed[printed.index("{\n") :])["peak_gib_per_device"]
        run_python(["-m", "trainer", *settings, f"run.dir={folder}"], folder)
        measured = timed_steps(folder)[-1]["perf/max_memory_allocated_gb"]
        sizes = f"{predicted:.2f} | {measured:.2f} | {predicted / measured - 1:+.0%}"
        print(f"| {model.partition('/')[2]} | {ranks} | `{own}` | {sizes} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
