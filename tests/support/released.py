"""Short runs in fp32 whose samples and gradients every later version has to reproduce.

released.json is this program's output with commit 95dc88f in PYTHONPATH. It uses only Windlass's public names.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import windlass

FIXTURE = Path(__file__).with_name("format_1")
_OPENING = "These words begin every prompt. "
_ROWS = {
    "grpo": [{"prompt": _OPENING + word * count} for count, word in enumerate(["a ", "no ", "yes ", "so "], start=1)],
    "sft": [{"prompt": _OPENING + word, "response": f"it is {word * 3}"} for word in ("a", "no", "yes", "so")],
    "dpo": [
        {"prompt": _OPENING + word, "chosen": f"I would say {word}", "rejected": "I would say nothing"}
        for word in "abcd"
    ],
}
_ONLINE = [f"reward.function={FIXTURE}/reward.py:score", "reward.processes=1", "rollout.samples_per_prompt=4"]
_ONLINE += ["rollout.max_new_tokens=40", "rollout.temperature=0.9", "algorithm.kl_loss_coef=0.05"]
RECIPES = {"grpo": _ONLINE, "ppo": [*_ONLINE, "rollout.top_p=0.9", "actor.rows_per_update=1"], "sft": [], "dpo": []}


def run(recipe, folder):
    """Return two steps' sampled ids, and for each optimizer step the whole gradient."""
    rows, gradients = folder / "rows.jsonl", []
    rows.write_text("".join(json.dumps(row) + "\n" for row in _ROWS.get(recipe, _ROWS["grpo"])))
    overrides = [f"recipe={recipe}", f"model.path={FIXTURE}/model", f"data.train_files={rows}", *RECIPES[recipe]]
    overrides += ["model.dtype=fp32", "cluster.launcher=inline", "cluster.device=cpu", "data.rows_per_step=2"]
    overrides += ["run.steps=2", "run.dump_rollouts=true", "actor.lr=1e-4", f"run.dir={folder}/run"]

    def record(optimizer, *_):
        parameters = optimizer.param_groups[0]["params"]
        gradients.append(torch.cat([parameter.grad.full_tensor().flatten() for parameter in parameters]))

    with register_optimizer_step_pre_hook(record):
        directory = windlass.train(overrides)
    lines = [line for file in sorted(directory.glob("rollouts/*")) for line in file.read_text().splitlines()]
    return [json.loads(line)["response_ids"] for line in lines], gradients


def sketch(gradient):
    """Return 16 projections on fixed directions. The distance between two sketches is about that of the gradients."""
    directions = torch.randint(2, (16, len(gradient)), generator=torch.Generator().manual_seed(0)) * 2.0 - 1
    return (directions @ gradient / 4).tolist()


if __name__ == "__main__":
    numbers = {}
    for name in RECIPES:
        with tempfile.TemporaryDirectory() as scratch:
            samples, found = run(name, Path(scratch))
        numbers[name] = {"samples": samples, "gradients": list(map(sketch, found))}
    Path(sys.argv[1]).write_text(json.dumps(numbers) + "\n")
