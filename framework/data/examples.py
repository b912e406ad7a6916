"""What the offline recipes train on, and the batch that it makes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from framework.batch import Batch


@dataclass(frozen=True)
class Example:
    """A prompt with one response, or with the chosen and the rejected one."""

    place: str
    prompt_ids: np.ndarray
    responses: tuple[np.ndarray, ...]
    trained: tuple[np.ndarray, ...]  # a mask for each response, with an entry per token
    longer_wins: float | None = None  # for a pair: 1 if the chosen response has more characters, 0.5 if as many


# For each row, its examples: one, or the documents that were packed into it.
Dataset = Sequence[Sequence[Example]]


def batch_of(examples: Sequence[Example]) -> Batch:
    batch = Batch.of([example.prompt_ids for example in examples], [example.responses for example in examples])
    trained_T = torch.from_numpy(np.concatenate([mask for example in examples for mask in example.trained]))
    return replace(batch, trained_T=trained_T, whole_groups=True)
