"""Counting the floating-point operations of a model's matrix products. docs/watching.md has the rules."""

from dataclasses import dataclass
from typing import NamedTuple


class Extent(NamedTuple):
    """These sizes decide the operations of one forward pass."""

    tokens: int
    pairs: float  # query-key pairs in the average layer, masked or not
    head_rows: int
    redone_pairs: float = 0  # the pairs for which backward repeats the first of attention's two products


class Flops(NamedTuple):
    useful: float = 0.0
    recomputed: float = 0.0

    def plus(self, other: "Flops") -> "Flops":
        return Flops(self.useful + other.useful, self.recomputed + other.recomputed)


@dataclass(frozen=True)
class Shape:
    """A model's forward pass takes these multiply-adds for each unit of an `Extent`."""

    per_token: float
    per_token_trained: float  # the part whose weights get a gradient
    per_token_last: float  # the part in each layer's last product, which checkpointing need not repeat
    per_pair: int
    per_head_row: int
    is_head_trained: bool
    attention_layers: int

    def forward(self, extent: Extent) -> float:
        return self._layers(extent) + 2.0 * extent.head_rows * self.per_head_row

    def training(self, extent: Extent, *, redoes_layers: bool, redoes_head: bool) -> Flops:
        """Count both passes. Backward has a product for each input's gradient, and one for each trained weight's."""
        head = 2.0 * extent.head_rows * self.per_head_row
        weights = 2.0 * extent.tokens * self.per_token_trained + head * self.is_head_trained
        useful = 2 * self.forward(extent) + weights + 2.0 * extent.pairs * self.per_pair
        layers = self._layers(extent) - 2.0 * extent.tokens * self.per_token_last
        return Flops(useful, layers * redoes_layers + head * redoes_head + extent.redone_pairs * self.per_pair)

    def _layers(self, extent: Extent) -> float:
        return 2.0 * (extent.tokens * self.per_token + extent.pairs * self.per_pair)
