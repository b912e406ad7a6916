"""A transformers model with a policy, value or reward head: the module that an engine shards and runs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from engine.attention.heads import key_value_share
from engine.attention.interface import Declined, plain_tokens, use_fast_attention
from engine.attention.kernels import KERNELS
from engine.model.layout import Layout, packed_layout, padded_layout
from engine.model.logits import ChunkedHead, LogitTransform, log_probs_and_entropy
from engine.model.lora import Adapter, is_adapter_weight, plain_name
from engine.model.pretrained import Pretrained, plain_attention, score_head
from engine.model.wrappers import is_wrapper
from framework import packing
from framework.algorithms.losses import PolicyOutput, ValueOutput
from framework.batch import Batch
from framework.models.adapters import AdapterSpec
from framework.rewards.classifier import ScoreScale


@dataclass(frozen=True)
class FastPaths:
    """These fields say which parts of a network are on the fast path."""

    packed: bool = False  # our attention over an unpadded prefix tree; else the model's own, padded
    chunked_head: bool = False  # our head on the trained positions; else the model's own logits
    kernel: str = "segments"  # the kernel for packed attention
    compiled: bool = False  # whether the blocks are compiled, except for attention


class Network(nn.Module):
    """A network maps a layout to a named tuple of tensors with the layout's N rows. The first is the role's result."""

    has_chunked_head: ClassVar[bool] = False
    must_be_causal: ClassVar[bool] = True
    own_head: ClassVar[tuple[str, ...]] = ()  # the parameters that are trained beside an adapter

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.path = FastPaths()
        self.adapter: Adapter | None = None
        self._plain_attention = plain_attention(model)

    def adapt(self, spec: AdapterSpec) -> None:
        self.adapter = Adapter(self.model, spec)

    def trains(self, name: str) -> bool:
        return self.adapter is None or is_adapter_weight(name) or name in self.own_head

    def initial_weights(self, stored: Any) -> dict[str, Tensor]:
        """Return each parameter's first value by its name, from the stored model and from the adapter."""
        weights = self._stored_weights(stored)
        if self.adapter is not None:
            weights |= {f"model.{name}": weight for name, weight in self.adapter.initial_weights().items()}
        return {name: weights[plain_name(name)] for name, _ in self.named_parameters()}

    def _stored_weights(self, stored: Any) -> dict[str, Tensor]:
        return _named("model", stored)

    def take(self, path: FastPaths) -> None:
        if path.packed:
            use_fast_attention(self.model)
        else:
            self.model.set_attn_implementation(self._plain_attention)
        if path.compiled != self.path.compiled:
            for block in blocks(self.model):  # only `forward`, so that FSDP2's and checkpointing's hooks stay outside
                if path.compiled:
                    block.forward = torch.compile(block.forward, dynamic=True)
                else:
                    del block.forward
        self.path = path

    def micro_batches(self, batch: Batch, budget_tokens: int) -> list[list[int]]:
        if not self.path.packed:
            return packing.pack_padded(batch, budget_tokens)
        kernel, config = KERNELS[self.path.kernel], self.model.config.get_text_config()
        copies = kernel.copies_context or max(batch.sequence_lengths().tolist(), default=0) > plain_tokens(config)
        copy_cost = (1 + kernel.most_padding) * key_value_share(config) if copies else 0.0
        return packing.pack(batch, budget_tokens, copy_cost)

    def layout(self, batch: Batch, device: torch.device) -> Layout:
        return packed_layout(batch, device, self.path.kernel) if self.path.packed else padded_layout(batch, device)

    def _hidden(self, layout: Layout) -> Tensor:
        return layout.scored(backbone(self.model)(**layout.inputs | {"use_cache": False}).last_hidden_state)


def backbone(model: Any) -> Any:
    """Return the model without its head. Some classes, such as Llama 4's, give a wrong `base_model`."""
    parts = [model.base_model, model.get_decoder(), getattr(model, "model", model)]
    return next((part for part in parts if part is not model), model)


def blocks(model: Any) -> list[nn.Module]:
    """Return the text model's repeated layers. All else, tied embeddings included, is sharded with the root."""
    names = set(model._no_split_modules or ())

    def search(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            if isinstance(module, nn.ModuleList) and (type(child).__name__.removeprefix("FSDP") in names or not names):
                yield child
            else:
                yield from search(child)

    return list(search(model.get_decoder() if is_wrapper(model) else model))


def _named(prefix: str, module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(prefix, remove_duplicate=False))


class Policy(Network):
    """A policy gives the response tokens' log-probs and entropies at the sampling temperature."""

    has_chunked_head = True

    def __init__(self, pretrained: Pretrained, dtype: torch.dtype, *, temperature: float, chunk_logits: int) -> None:
        super().__init__(pretrained.skeleton(dtype))
        self._transform = LogitTransform.of(self.model.config.get_text_config(), temperature)
        self._chunk_logits = chunk_logits

    def take(self, path: FastPaths) -> None:
        if path.chunked_head and type(self.model.get_output_embeddings()) is not nn.Linear:
            raise Declined("its output layer is not a plain linear one")
        super().take(path)

    def forward(self, layout: Layout) -> PolicyOutput:
        if not self.path.chunked_head:
            logits = layout.scored(self.model(**layout.inputs | {"use_cache": False}).logits)
            return PolicyOutput(*log_probs_and_entropy(logits.float() / self._transform.temperature, layout.targets_N))
        head = self.model.get_output_embeddings()
        arguments = (head.weight, head.bias, layout.targets_N, self._transform, self._chunk_logits)
        return PolicyOutput(*ChunkedHead.apply(self._hidden(layout), *arguments))


class Value(Network):
    """A critic values the state before each response token. Its head starts at 0, or as a reward model's own."""

    own_head = ("head.weight", "head.bias")

    def __init__(self, pretrained: Pretrained, dtype: torch.dtype, *, score_scale: ScoreScale | None = None) -> None:
        model = pretrained.skeleton(dtype)
        super().__init__(backbone(model))
        self._score_scale = score_scale
        old_head = getattr(model, "score", None) or model.get_output_embeddings()
        width = getattr(old_head, "in_features", None) or model.config.get_text_config().hidden_size
        self.head = nn.Linear(width, 1, device="meta", dtype=dtype)

    def _stored_weights(self, stored: Any) -> dict[str, Tensor]:
        weights = _named("model", backbone(stored))
        weights |= {"head.weight": torch.zeros(self.head.weight.shape), "head.bias": torch.zeros(1)}
        if isinstance(score := getattr(stored, "score", None), nn.Linear) and score.out_features == 1:
            weights |= _named("head", score)
            if (scale := self._score_scale) is not None:  # standardise the values as the rewards are
                weights["head.weight"] = weights["head.weight"].float() / scale.std
                weights["head.bias"] = (weights["head.bias"].float() - scale.mean) / scale.std
        return weights

    def forward(self, layout: Layout) -> ValueOutput:
        hidden = self._hidden(layout)
        # In fp32: advantages are small differences between neighbouring values.
        return ValueOutput(hidden.float() @ self.head.weight[0].float() + self.head.bias.float(), hidden)


class RewardHead(Network):
    """A reward model in training is transformers' classifier with one label, read before each trained token."""

    own_head = ("model.score.weight",)

    def __init__(self, pretrained: Pretrained, dtype: torch.dtype) -> None:
        super().__init__(pretrained.skeleton(dtype))
        score_head(self.model, pretrained.source)

    def forward(self, layout: Layout) -> ValueOutput:
        hidden, head = self._hidden(layout), self.model.score
        scores = hidden.float() @ head.weight[0].float()
        return ValueOutput(scores if head.bias is None else scores + head.bias.float(), hidden)


class ClassifierOutput(NamedTuple):
    logits_SL: Tensor


class Classifier(Network):
    """A sequence classifier gives logits for each text. A text is a prompt with a placeholder for its response."""

    must_be_causal = False

    def __init__(self, pretrained: Pretrained, dtype: torch.dtype) -> None:
        super().__init__(pretrained.skeleton(dtype))
        self._pad_id = self.model.config.get_text_config().pad_token_id

    def take(self, path: FastPaths) -> None:
        if path.packed and not hasattr(self.model, "score"):
            raise Declined("it is not a causal model with a score layer")
        super().take(path)

    def micro_batches(self, batch: Batch, budget_tokens: int) -> list[list[int]]:
        can_batch = self.path.packed or self._pad_id is not None
        return super().micro_batches(batch, budget_tokens if can_batch else 1)

    def layout(self, batch: Batch, device: torch.device) -> Layout:
        if not self.path.packed:
            return padded_layout(batch, device, self._pad_id or 0)
        # transformers reads the score at the last token that isn't the pad token, which may also be the end token.
        texts = [text.tolist() for text in batch.prompts()]
        for text in texts:
            while len(text) > 1 and text[-1] == self._pad_id:
                text.pop()
        stripped = Batch.of(texts, [[[0]]] * len(texts))
        return packed_layout(replace(stripped, prompt_of_S=batch.prompt_of_S), device, self.path.kernel)

    def forward(self, layout: Layout) -> ClassifierOutput:
        logits = self.model.score(self._hidden(layout)) if self.path.packed else self.model(**layout.inputs).logits
        return ClassifierOutput(logits.float())
