"""Weights on their way between two pools."""

import warnings
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor


class HostWeight(NamedTuple):
    """A tensor's bytes as a NumPy array, which Ray maps from its object store. It would pickle the tensor itself."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    data: np.ndarray

    @classmethod
    def of(cls, name: str, weight: Tensor) -> Self:
        """Start the copy to the host. Its bytes are there only once the device has been synchronised."""
        # Such a copy goes to pinned memory that torch reuses. Fresh memory would cost a fault for every page.
        data = weight.reshape(-1).view(torch.uint8).to("cpu", non_blocking=True)
        return cls(name, weight.dtype, tuple(weight.shape), data.numpy())

    def tensor(self) -> Tensor:
        """Return a view of the bytes, which must not be written to."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch has no read-only tensors
            return torch.from_numpy(self.data).view(self.dtype).view(self.shape)
