"""Applying FSDP2 to a network from outside, and filling each rank's shards."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed._composable import checkpoint
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from engine.devices.world import World
from engine.model.networks import Network, blocks
from engine.progress import note_progress


def shard(
    network: Network,
    world: World,
    dtype: torch.dtype,
    frozen_dtype: torch.dtype,
    *,
    trainable: bool,
    checkpointing: bool,
) -> None:
    """Shard a network whose parameters are on the meta device. Trained parameters are kept in fp32."""
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(trainable and network.trains(name))
        parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else frozen_dtype)
    # The model casts its own activations, and keeps some in fp32 on purpose.
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for block in blocks(network.model):
        # Use torch's checkpointing, because that of transformers works only in training mode, which enables dropout.
        if checkpointing:
            checkpoint(block)
        fully_shard(block, mesh=world.mesh, mp_policy=policy, reshard_after_forward=not stays_whole(network, world))
    fully_shard(network, mesh=world.mesh, mp_policy=policy, reshard_after_forward=False)
    # Losses are already divided by a count over all ranks, so gradients are summed. XCCL's AVG can also divide twice
    # (intel/torch-xpu-ops 3020). Neither setter is recursive.
    for module in sharded_modules(network):
        module.set_force_sum_reduction_for_comms(True)
        if world.size > 1:  # a single rank would copy the gradients just to divide them by 1
            module.set_gradient_divide_factor(1.0)


def stays_whole(network: Network, world: World) -> bool:
    """Return whether weights stay gathered between passes.

    They do with a single shard, unless some are frozen, since those would then be held twice.
    """
    return world.shards == 1 and network.adapter is None and next(network.parameters()).requires_grad


def sharded_modules(network: nn.Module) -> list[Any]:
    return [module for module in network.modules() if isinstance(module, FSDPModule)]


def adopt(network: Network, tensors: Mapping[str, Tensor]) -> None:
    """Assign these parameters and buffers to a network on the meta device, without copying them."""
    for name in dict(network.named_buffers(remove_duplicate=False)):
        owner, _, own_name = name.rpartition(".")
        setattr(network.get_submodule(owner), own_name, tensors[name])
    network.load_state_dict({name: tensors[name] for name in network.state_dict()}, assign=True)


def shard_rows(length: int, world: World) -> slice:
    """Return this rank's FSDP2 shard of a weight with `length` rows. The last ranks may get fewer rows, or none."""
    rows = -(-length // world.shards)
    first = world.rank % world.shards * rows
    return slice(first, first + rows)


@torch.no_grad()
def fill(network: Network, weights: dict[str, Tensor], world: World) -> None:
    """Allocate this rank's shards and copy into each its rows of the weight. No other rows are read."""
    buffers = dict(network.named_buffers(remove_duplicate=False))
    network.to_empty(device=world.torch_device)
    for name, buffer in buffers.items():
        network.get_buffer(name).copy_(buffer)
    for name, parameter in network.named_parameters():
        assert isinstance(parameter, DTensor)
        parameter.to_local().copy_(weights[name][shard_rows(len(parameter), world)])
        note_progress()
