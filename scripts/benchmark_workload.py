"""The workloads, which both sides of the benchmark read."""

from typing import Any, NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KL_LOSS_COEF = 0.001
KL_REWARD_COEF = 0.05
LR = 1e-6
MAX_TOKENS = 1024  # per conversation


class Workload(NamedTuple):
    recipe: str
    rows: int
    samples: int = 1
    new_tokens: int = 0
    solved_examples: int = 0  # few-shot examples before each question


WORKLOADS = {
    "grpo": Workload("grpo", 4, 8, 128),
    "grpo-long": Workload("grpo", 2, 8, 64, solved_examples=4),
    "ppo": Workload("ppo", 32, 1, 64),
    "sft": Workload("sft", 16),
}


def reward(solution_str: str, **_: Any) -> float:
    """Score closeness to 200 characters. The score varies within every group, so that no group can be skipped."""
    return -abs(len(solution_str) - 200) / 200
