"""The `grpo` workload, which both sides of the benchmark read."""

from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS_PER_STEP = 4
SAMPLES_PER_PROMPT = 8
MAX_NEW_TOKENS = 128
KL_LOSS_COEF = 0.001
LR = 1e-6


def reward(solution_str: str, **_: Any) -> float:
    """Nearness to 200 characters. It differs within every group, so that no group can be skipped."""
    return -abs(len(solution_str) - 200) / 200
