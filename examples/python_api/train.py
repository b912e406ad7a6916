"""Train and evaluate from Python, with two rewards and a callback."""

import random
import re

import windlass


def correct(solution_str, ground_truth, **_):
    return float(re.findall(r"\d+", solution_str)[-1:] == [ground_truth])


def brief(solution_str, **_):
    return -len(solution_str) / 100


class BestReply(windlass.Callback):
    def on_step_end(self, event):
        best = max(event.samples, key=lambda sample: sample["score"])
        event.metrics["best_reply/characters"] = len(best["response"])
        print(f"Best reply of step {event.step}: {best['response']!r}")


rows = [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a in range(10) for b in range(10)]
random.Random(0).shuffle(rows)
settings = {
    "model.path": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "model.dtype": "fp32",
    "data.rows_per_step": 4,
    "rollout.max_new_tokens": 16,
    "actor.lr": 2e-5,
    "run.steps": 10,
}

run = windlass.train(settings, data=rows[20:], reward=[correct, brief], callbacks=[BestReply])
metrics = windlass.evaluate(settings | {"model.path": run / "model"}, data=rows[:20], reward=correct)
print(f"Right on {metrics['val/score']:.0%} of the held-out sums.")
