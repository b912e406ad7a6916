"""Writing trained weights as a transformers folder, and an adapter as peft's."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from engine.lora import Adapter
from engine.pretrained import Pretrained


class Destination(NamedTuple):
    model: Path
    adapter: Path | None = None
    as_fp32: bool = False


def write_model(
    pretrained: Pretrained,
    weights: Iterable[tuple[str, Tensor]],
    adapter: Adapter | None,
    computed_in: torch.dtype,
    destination: Destination,
) -> None:
    """`weights` are those that were trained: all of the model's, or the adapter's and a head's."""
    if adapter is not None:
        trained, source = {name: weight.cpu() for name, weight in weights}, pretrained.source
        if destination.adapter is not None:
            adapter.save(trained, destination.adapter, source.name if source.revision else str(source.folder))
        bases = ((name, trained.get(name, base.detach())) for name, base in pretrained.stored.named_parameters())
        weights = ((name, adapter.merged(name, base, trained.__getitem__)) for name, base in bases)
        computed_in = torch.float32  # the run never rounded these sums
    pretrained.save_with(weights, destination.model, computed_in, as_fp32=destination.as_fp32)
