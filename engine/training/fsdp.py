"""The FSDP2 engine: runs and trains one network on this rank's share of a batch. It knows no algorithm."""

import gc
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from engine.devices import peak_bytes
from engine.devices.world import World
from engine.model.layout import Layout
from engine.model.lora import is_adapter_weight, plain_name
from engine.model.networks import Network
from engine.model.pretrained import Pretrained
from engine.model.probe import probe
from engine.model.rounding import rounded_without_bias
from engine.model.shape import shape_of
from engine.model.spec import ModelSpec
from engine.progress import note_progress
from engine.training.sharding import adopt, fill, shard, sharded_modules, stays_whole
from framework.algorithms.losses import Loss
from framework.batch import Batch
from framework.models.buckets import layer_of
from framework.planning.flops import Extent, Flops
from framework.planning.memory import MicroBatchPlan

LossFunction = Callable[[Any, Batch], Loss]

# FSDP2 deadlocks unless all ranks make the same number of passes, so ranks with less work run this.
_FILLER = Batch.of([[0, 0]], [[[0]]])


@dataclass(frozen=True)
class UpdateResult:
    """This is one rank's part of an update. Its sums add up over ranks."""

    # This is the norm before clipping, and the same on all ranks. If it is not finite, no weight changed.
    grad_norm: float
    terms: dict[str, float]
    token_sums: dict[str, float]
    tokens: int
    peak_bytes: int


class FsdpEngine:
    """Runs and trains one sharded network. All ranks of the world have to call each method together."""

    def __init__(self, world: World, pretrained: Pretrained, spec: ModelSpec) -> None:
        dtype, training = world.compute_dtype(spec.dtype), spec.training
        self._world, self._spec, self.dtype, self.trains = world, spec, dtype, training is not None
        self._max_grad_norm = training.max_grad_norm if training else None
        is_stored_in_bf16 = all(parameter.dtype == torch.bfloat16 for parameter in pretrained.stored.parameters())
        self._frozen_dtype, self._hollow = torch.bfloat16 if is_stored_in_bf16 else dtype, pretrained.hollow(dtype)
        self.network = self._skeleton()
        fill(self.network, self.network.initial_weights(pretrained.stored), world)
        # Keep the sharded parameters, because during a pass the network's attributes point to gathered copies.
        self._tensors: dict[str, Tensor] = dict(self.network.named_parameters(remove_duplicate=False))
        tuning_tokens = min(spec.tuning_tokens, spec.micro_batch.budget_tokens)
        self.notes = probe(self, pretrained.source, world, spec.fast_path, spec.compiles, tuning_tokens)
        self._starting_adapter = [shard.clone() for shard in self._adapter_shards()]
        if training is not None:
            self.optimizer = torch.optim.AdamW(
                [parameter for parameter in self.network.parameters() if parameter.requires_grad],
                betas=training.betas,
                weight_decay=training.weight_decay,
                fused=world.device.fused_optimizer,
            )

    def _skeleton(self) -> Network:
        network = self._spec.network(self._hollow, self.dtype, chunk_logits=self._world.device.head_chunk_logits)
        if self._spec.adapter is not None:
            network.adapt(self._spec.adapter)
        checkpointing = self._spec.micro_batch.checkpointing
        shard(network, self._world, self.dtype, self._frozen_dtype, trainable=self.trains, checkpointing=checkpointing)
        self._shape = shape_of(network.model)
        return network

    def renew(self, micro_batch: MicroBatchPlan | None = None) -> None:
        """Put the same weights into new modules, since FSDP2 does not recover from a pass that raised.

        Any gradients accumulated so far are discarded with the old modules.
        """
        self._spec = replace(self._spec, micro_batch=micro_batch or self._spec.micro_batch)
        path = self.network.path
        buffers = dict(self.network.named_buffers(remove_duplicate=False))
        del self.network
        with torch.enable_grad():  # autograd keeps the rest of a failed backward pass until it runs another
            torch.ones((), requires_grad=True).backward()
        gc.collect()
        self.network = self._skeleton()
        adopt(self.network, self._tensors | buffers)
        self.network.take(path)
        self.network.zero_grad()

    def weight_tensors(self) -> list[Tensor]:
        return [*self._tensors.values(), *self._starting_adapter]

    def optimizer_tensors(self) -> list[Tensor]:
        return [tensor for state in self.optimizer.state.values() for tensor in state.values()] if self.trains else []

    def infer(self, batch: Batch) -> Tensor:
        """Return the network's result for each response token on the host, with 0 where a token is not trained."""
        return self.outputs(batch, count=1)[0]

    @torch.no_grad()
    def infer_at_start(self, batch: Batch) -> Tensor:
        """Run `infer` with the adapter as it was before training. For a new adapter, that is the base model."""
        shards = self._adapter_shards()
        present = [shard.clone() for shard in shards]
        torch._foreach_copy_(shards, self._starting_adapter)
        try:
            return self.infer(batch)
        finally:
            torch._foreach_copy_(shards, present)

    def _adapter_shards(self) -> list[Tensor]:
        parameters: Iterator[tuple[str, Any]] = self.network.named_parameters()
        return [parameter.detach().to_local() for name, parameter in parameters if is_adapter_weight(name)]

    @torch.no_grad()
    def outputs(self, batch: Batch, count: int | None = None) -> list[Tensor]:
        """Return the first `count` outputs, or all. The host reads them only after the last pass."""
        passes = self._passes(batch)
        outputs = [self._first_outputs(batch.select(own) if own else _FILLER, count) for own in passes]
        for module in sharded_modules(self.network):
            module.reshard()
        columns = [torch.zeros(len(batch.response_ids_T), *part.shape[1:]) for part in outputs[0]]
        for sequences, output in zip(passes, outputs, strict=True):
            for column, part in zip(columns, output, strict=True) if sequences else ():
                column[batch.tokens_of(sequences)] = part.float().cpu()
        return columns

    def _first_outputs(self, micro_batch: Batch, count: int | None) -> list[Tensor]:
        output, layout = self._forward(self.network, micro_batch)
        return [layout.per_token(part) for part in output[:count]]

    def update(
        self, batch: Batch, loss_function: LossFunction, lr: float, stepping: AbstractContextManager[None] | None = None
    ) -> UpdateResult:
        """Take one optimizer step on the gradient of the loss, summed over all ranks' micro-batches."""
        terms: dict[str, Any] = defaultdict(float)
        token_sums: dict[str, Any] = defaultdict(float)
        passes = self._passes(batch)
        root: Any = self.network
        for number, sequences in enumerate(passes, start=1):
            if self._world.size == 1:  # with nothing to exchange, weights and gradients stay where they are
                root.set_requires_gradient_sync(number == len(passes))
                root.set_reshard_after_backward(number == len(passes) or not stays_whole(root, self._world))
            root.set_requires_all_reduce(number == len(passes))  # hybrid sharding crosses nodes once per update
            if not sequences:
                output, _ = self._forward(self.network, _FILLER)
                (output[0].sum() * 0).backward()
                continue
            micro_batch = batch.select(sequences)
            output, layout = self._forward(self.network, micro_batch)
            # Losses read no hidden states, of which a copy for each token could be far larger than the prefix tree.
            output = type(output)(*(layout.per_token(part) if part.ndim == 1 else part for part in output))
            micro_batch = micro_batch.to(self._world.torch_device)
            loss = loss_function(output, micro_batch)
            loss.total.backward()
            for name, term in loss.terms.items():
                terms[name] += term.detach()
            for name, values_T in loss.per_token.items():
                token_sums[name] += (values_T.detach() * micro_batch.trained_T).sum()
        terms, token_sums = _floats(terms), _floats(token_sums)
        with stepping or nullcontext():
            grad_norm = self._step(lr)
        return UpdateResult(
            grad_norm=grad_norm,
            terms=terms,
            token_sums=token_sums,
            tokens=int(batch.trained_T.sum()),
            peak_bytes=peak_bytes(self._world.torch_device),
        )

    def _step(self, lr: float) -> float:
        parameters = list(self.network.parameters())
        norm = torch.nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        assert isinstance(norm, DTensor)
        norm = norm.full_tensor()
        if math.isfinite(grad_norm := norm.item()):
            if self._max_grad_norm is not None and grad_norm > self._max_grad_norm:
                shards = [p.grad.to_local() for p in parameters if isinstance(p.grad, DTensor)]
                torch._foreach_mul_(shards, self._max_grad_norm / (grad_norm + 1e-6))
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
        self.optimizer.zero_grad()
        return grad_norm

    def changing_weights(self, whole_layers: bool) -> dict[str, int]:
        """Return the names and sizes of the plain transformers model's weights that training changes."""
        sizes = {name: weight.numel() for name, weight in self._parameters().items() if not is_adapter_weight(name)}
        if (adapter := self.network.adapter) is None:
            return sizes
        layers = set(map(layer_of, adapter.adapted_weights))
        names = [name for name in sizes if layer_of(name) in layers] if whole_layers else adapter.adapted_weights
        return {name: sizes[name] for name in names}

    def model_weights(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """Gather these weights one at a time, in the compute dtype, with the adapter merged into them.

        Without an adapter they are rounded to the nearest, which gives exactly the numbers that the engine computes
        with. Merged weights are rounded stochastically, because the engine applies the adapter unmerged, and its change
        is often smaller than the rounding error.
        """
        parameters, adapter = self._parameters(), self.network.adapter

        def whole(name: str) -> Tensor:
            return parameters[name].detach().full_tensor()

        for name in names:
            note_progress()
            if adapter is None or not adapter.changes(name):  # cast first, which halves what the ranks exchange
                yield name, parameters[name].detach().to(self.dtype).full_tensor()
            else:
                yield name, rounded_without_bias(name, adapter.merged(name, whole(name), whole), self.dtype)

    def trained_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Gather the model's trained parameters one at a time."""
        for name, parameter in self._parameters().items():
            if parameter.requires_grad:
                yield name, parameter.detach().full_tensor()
                note_progress()

    def _parameters(self) -> dict[str, Any]:
        return {plain_name(name): parameter for name, parameter in self.network.model.named_parameters()}

    def _passes(self, batch: Batch) -> list[list[int]]:
        """Return this rank's micro-batches, then empty ones up to the most that any rank has, and at least one."""
        micro_batches = self.network.micro_batches(batch, self._spec.micro_batch.budget_tokens)
        count = max(1, *self._world.gather(len(micro_batches)))
        return micro_batches + [[]] * (count - len(micro_batches))

    def _forward(self, network: Network, batch: Batch) -> tuple[Any, Layout]:
        """Return the network's output, and the layout that maps its rows to the response tokens."""
        output = network(layout := network.layout(batch, self._world.torch_device))
        note_progress()
        if batch is not _FILLER:
            self._count(layout, network.path.chunked_head)
        return output, layout

    def _count(self, layout: Layout, has_chunked_head: bool) -> None:
        tokens = layout.inputs["input_ids"].numel()
        extent = Extent(tokens, layout.pairs, len(layout.targets_N) if has_chunked_head else tokens)
        if kernel := layout.inputs.get("windlass_attender"):
            layers = self._shape.attention_layers or 1
            pairs = max(layout.pairs - kernel.skipped_pairs / layers, 0)
            extent = extent._replace(pairs=pairs, redone_pairs=kernel.block_pairs / layers)
        flops = Flops(self._shape.forward(extent))
        if torch.is_grad_enabled():
            flops = self._shape.training(
                extent, redoes_layers=self._spec.micro_batch.checkpointing, redoes_head=has_chunked_head
            )
        self._world.flops = self._world.flops.plus(flops)


def _floats(sums: dict[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in sums.items()}
