"""Stochastic rounding of fp32 weights to bf16 or fp16.

Training moves most weights by less than half the gap between two bf16 numbers. Where they started as bf16 numbers,
rounding to the nearest would put them back, and so undo the training.
"""

import zlib
from functools import cache

import torch
from torch import Tensor

from framework.batch import sent_to

_AT_A_TIME = 2**22  # elements per chunk, each of which needs 4 temporary bytes
_DRAWS = 2**16  # bf16 drops 16 of fp32's bits, and fp16 drops 13


def rounded_without_bias(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Round each number to one of its two neighbours in `dtype`, with probabilities that preserve its expected value.

    The draws depend only on the weight's name and the element's index. So all ranks and devices round alike, as do a
    resumed run and an export, and no random generator's state is touched.
    """
    if dtype.itemsize >= weight.itemsize:
        return weight.to(dtype)
    gap = int(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)  # between neighbours, in fp32 ULPs
    draws, rounded = _draws(weight.device, gap), weight.new_empty(weight.shape, dtype=dtype)
    bits = weight.reshape(-1).view(torch.int32)
    for index, (part, target) in enumerate(
        zip(bits.split(_AT_A_TIME), rounded.view(-1).split(_AT_A_TIME), strict=True)
    ):
        first = zlib.crc32(f"{name} {index}".encode()) % _DRAWS
        # Adding the draw carries into the kept bits with a probability equal to the dropped bits' share of the gap.
        target.copy_((part + draws[first : first + len(part)]).bitwise_and_(-gap).view(torch.float32))
    return rounded


@cache
def _draws(device: torch.device, gap: int) -> Tensor:
    """Return the integers below `gap` in a fixed random order, each equally often. The table takes 16 MiB."""
    order = torch.randperm(_AT_A_TIME + _DRAWS, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return sent_to(order % gap, device)
