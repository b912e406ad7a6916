"""Measure how pre-training scales with the corpus, and what packing gives SFT. docs/performance.md has the method."""

import argparse
import random
import sys
import tempfile
from pathlib import Path

from benchmark_process import run_python, timed_steps
from benchmark_workload import MODEL

from framework.errors import InputError
from framework.models.sources import find_model


def write_corpus(file: Path, paragraphs: list[str], megabytes: int) -> None:
    rng = random.Random(0)
    with file.open("w") as output:
        while output.tell() < megabytes * 10**6:
            output.write("\n\n".join(rng.choices(paragraphs, k=100)) + "\n\n")


def corpus_growth(text: Path, sizes: list[int], common: list[str], scratch: Path) -> None:
    """Print how time and memory grow with the corpus.

    It is one file, and so one document, which is the hardest case.
    """
    paragraphs, costs = text.read_text().split("\n\n"), []
    for megabytes in sizes:
        write_corpus(corpus := scratch / "corpus.txt", paragraphs, megabytes)
        settings = [*common, "recipe=pretrain", f"data.train_files={corpus}", f"data.cache_dir={scratch}/cache"]
        preparing = run_python(["-m", "trainer", "prepare", *settings], scratch / f"prepare_{megabytes}")
        folder = scratch / f"pretrain_{megabytes}"
        short = ["data.rows_per_step=2", "run.steps=3", f"run.dir={folder}"]
        training = run_python(["-m", "trainer", *settings, *short], folder)
        costs.append((preparing.seconds, preparing.resident_gib, training.resident_gib))
        print(
            f"{megabytes:>5} MB: prepared in {preparing.seconds:.0f} s with {preparing.resident_gib:.2f} GiB; "
            f"trained with {training.resident_gib:.2f} GiB",
            flush=True,
        )
    time, preparing_memory, training_memory = (last / first for first, last in zip(costs[0], costs[-1], strict=True))
    print(
        f"{sizes[-1] / sizes[0]:g} times the text: {time:.1f} times the time, {preparing_memory:.2f} times the memory "
        f"to prepare, {training_memory:.2f} times to train."
    )


def packing(conversations: Path, steps: int, common: list[str], scratch: Path) -> None:
    rates = []
    for name, fast_path in (("packed", "true"), ("padded", "false")):
        settings = ["recipe=sft", f"data.train_files={conversations}", f"model.fast_path={fast_path}"]
        folder = scratch / name
        cost = run_python(["-m", "trainer", *common, *settings, f"run.steps={steps + 1}", f"run.dir={folder}"], folder)
        tokens, trained, seconds = (
            sum(step[metric] for step in timed_steps(folder))
            for metric in ("perf/total_num_tokens", "train/tokens", "timing_s/step")
        )
        rates.append(tokens / seconds)
        print(
            f"{name}: {rates[-1]:.0f} tokens per second, {trained / seconds:.0f} of them trained, "
            f"{cost.resident_gib:.1f} GiB",
            flush=True,
        )
    print(f"Packed is {rates[0] / rates[1]:.2f} times as fast as padded.")


def main(scratch: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="a text file, from whose paragraphs the corpora are drawn")
    parser.add_argument("--megabytes", type=int, nargs=2, default=[50, 500], help="the two corpora's sizes")
    parser.add_argument("--conversations", type=Path, help="a file for recipe=sft")
    parser.add_argument("--steps", type=int, default=3, help="measured steps of SFT, after one to warm up")
    parser.add_argument("--launcher", choices=["ray", "inline"], default="ray")
    arguments = parser.parse_args()
    if not (arguments.text or arguments.conversations) or arguments.steps < 1:
        parser.error("give --text, --conversations or both, and at least one step")
    common = [f"model.path={find_model('model', MODEL).folder}", f"cluster.launcher={arguments.launcher}"]
    common.append("cluster.devices_per_node=1")
    if arguments.text:
        corpus_growth(arguments.text, arguments.megabytes, common, scratch)
    if arguments.conversations:
        packing(arguments.conversations, arguments.steps, common, scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        try:
            main(Path(name))
        except (InputError, OSError) as error:
            sys.exit(f"Error: {error}")
