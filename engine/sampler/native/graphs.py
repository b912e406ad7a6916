"""Decoding steps of a few fixed sizes.

A captured graph, which spares the host from launching each of a step's kernels, has to have fixed sizes. Without
graphs they matter too, since libraries such as oneDNN compile attention anew for each shape.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Step = Callable[[Tensor, Tensor, int], Tensor]  # from tokens, their positions and the longest sequence to logits
Capture = Callable[[Callable[[], Tensor]], Callable[[], Tensor]]

_FEWEST_SLOTS, _FEWEST_TOKENS = 8, 256
_GRAPHS_KEPT = 4  # each has its own memory


class FixedSizeSteps:
    """Rounds a step's sizes up. Spare slots decode a token that nobody reads."""

    def __init__(self, step: Step, capture: Capture | None, slots: int, tokens: int, device: torch.device) -> None:
        self._step, self._capture, self._slots, self._tokens = step, capture, slots, tokens
        self._inputs = torch.zeros(2, slots, dtype=torch.long, device=device)
        self._graphs: dict[tuple[int, int], Callable[[], Tensor]] = {}
        self._sizes_per_doubling = 1 if capture else 4  # graphs are captured anew in each call, and shapes only once

    def __call__(self, tokens_B: Tensor, positions_B: Tensor, longest: int) -> Tensor:
        """The next call may overwrite the result."""
        used = len(tokens_B)
        sizes = self._rounded(used, _FEWEST_SLOTS, self._slots), self._rounded(longest, _FEWEST_TOKENS, self._tokens)
        self._inputs.zero_()
        self._inputs[0, :used], self._inputs[1, :used] = tokens_B, positions_B
        if sizes not in self._graphs:
            if len(self._graphs) == _GRAPHS_KEPT:
                del self._graphs[next(iter(self._graphs))]
            tokens, positions = self._inputs[:, : sizes[0]]
            call = partial(self._step, tokens, positions, sizes[1])
            self._graphs[sizes] = self._capture(call) if self._capture else call
        return self._graphs[sizes]()[:used]

    def _rounded(self, size: int, least: int, most: int) -> int:
        unit = max((1 << (size - 1).bit_length()) // 2 // self._sizes_per_doubling, least)
        return min(size + -size % unit, most)
