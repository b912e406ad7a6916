"""Writing trained weights as a transformers folder, and an adapter as peft's."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from engine.devices import HOST
from engine.model.lora import Adapter
from engine.model.pretrained import Pretrained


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
    device: torch.device = HOST,
) -> None:
    """Write the trained model to the destination, and its adapter too if the destination has a place for that.

    `weights` are those that were trained: all of the model's, or the adapter's and a head's. An adapter is merged on
    `device`, and only the weights that it changes are touched.
    """
    if adapter is not None:
        trained = {name: weight.to(device) for name, weight in weights}
        if destination.adapter is not None:
            on_host = {name: weight.cpu() for name, weight in trained.items()}
            adapter.save(on_host, destination.adapter, pretrained.source, pretrained.renaming)
        changed = trained.keys() | set(adapter.adapted_weights)
        bases = ((n, trained.get(n, base.detach())) for n, base in pretrained.stored.named_parameters() if n in changed)
        weights = ((name, adapter.merged(name, base.to(device), trained.__getitem__)) for name, base in bases)
        computed_in = torch.float32  # the run never rounded the merged weights
    pretrained.save_with(weights, destination.model, computed_in, as_fp32=destination.as_fp32)
