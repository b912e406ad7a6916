"""A task that a tiny model learns in 25 steps: to write the letter a."""

import plain
import tiny
import transformers
from harness import REWARDS, tiny_run


def overrides(model, folder, *more):
    """Write the rows into the folder, and return the overrides of a run in `folder/run`."""
    rows, held_out = (
        tiny.write_rows(folder / name, [{"prompt": f"say {number}"} for number in numbers])
        for name, numbers in {"rows.jsonl": range(7), "val.jsonl": (7, 8, 9)}.items()
    )
    own = [f"reward.function={REWARDS}:share_of_a", "rollout.max_new_tokens=6", "actor.lr=1e-2", "critic.lr=1e-3"]
    own += [f"data.val_files={held_out}", "val.temperature=1.0", "val.samples_per_prompt=16"]
    own += ["cluster.device=cpu", "run.steps=25", f"run.dir={folder}/run"]
    return tiny_run(model(initializer_range=0.02), rows, *more, *own)


def assert_has_learned(run):
    first, *_, last = tiny.read_rows(run / "metrics.jsonl")
    assert first["val/score"] < 0.1
    assert last["val/score"] > 0.8
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    prompt = tokenizer.encode("[user]say 8</s>[assistant]")
    assert plain.log_probs(tiny.eager(run / "model"), [(prompt, tokenizer.encode("aaa")[1:])]).exp().min() > 0.7
