"""Measuring a model's footprint from its config, by running it on tensors that hold no data."""

import copy
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import transformers
from torch import Tensor
from torch._subclasses import FakeTensorMode

from engine.attention.heads import attention_heads
from engine.attention.interface import LayerAttention, fast_inputs, plain_tokens, use_fast_attention
from engine.model.lora import Adapter, is_adapter_weight
from engine.model.networks import backbone, blocks
from engine.model.pretrained import model_class, plain_attention, separate_text_class
from framework.models.adapters import AdapterSpec
from framework.models.sources import ModelSource
from framework.planning.memory import Footprint

_TOKENS = 32
_SAVED_PER_WIDTH = 24  # activations per layer and token, in hidden sizes, if the model can't run without data
_MEASURED: dict[tuple[Any, ...], Footprint] = {}

logging.getLogger(FakeTensorMode.__module__).setLevel(logging.CRITICAL)  # it would log the errors that it also raises


def measure(
    source: ModelSource, head: str, dtype: torch.dtype, adapter: AdapterSpec | None, fast_path: bool
) -> Footprint:
    """Return the model's footprint. It is cached, since several roles often have the same model."""
    key = (source.fingerprint, head == "policy", dtype, adapter and repr(adapter.config), fast_path)
    if key not in _MEASURED:
        found = _measure(source, head, dtype, adapter, fast_path)
        if found.is_guess and dtype == torch.float32:  # without data, experts' grouped products run only in bf16
            half = _measure(source, head, torch.bfloat16, adapter, fast_path)
            saved, cached = 2 * half.saved_bytes_per_token, 2 * half.cached_bytes_per_token
            found = replace(half, saved_bytes_per_token=saved, cached_bytes_per_token=cached)
        _MEASURED[key] = found
    return _MEASURED[key]


def _measure(
    source: ModelSource, head: str, dtype: torch.dtype, adapter: AdapterSpec | None, fast_path: bool
) -> Footprint:
    config = source.config()
    text = config.get_text_config()
    loader = model_class(source, classifier=head != "policy" and source.is_classifier())
    with source.reading("config.json as a language model's"), torch.device("meta"):
        build = getattr(loader, "from_config", None) or loader._from_config
        options = {"trust_remote_code": source.trust_remote_code} if hasattr(loader, "from_config") else {}
        model = build(copy.deepcopy(config), dtype=dtype, **options).eval()
        whole = model
        if head == "policy" and separate_text_class(config):
            whole = transformers.AutoModelForImageTextToText.from_config(copy.deepcopy(config), **options)
    only_exported = _count(whole.parameters()) - _count(model.parameters())
    if adapter is not None:
        Adapter(model, adapter)
    counted = model if head == "policy" else backbone(model)
    for name, parameter in counted.named_parameters():
        parameter.requires_grad_(adapter is None or is_adapter_weight(name))
        parameter.data = parameter.data.to(dtype)  # as FSDP2 gathers it
    layers = [_count(block.parameters()) for block in blocks(counted)] or [0]
    embedding = model.get_input_embeddings().weight
    width, by_layer = embedding.shape[1], attention_heads(text)
    heads = max((layer.queries for layer in by_layer), default=0)
    own_attention = plain_attention(model)

    attender, saved = _Attender(), None
    with suppress(Exception):  # whatever fails here also makes the probe decline the fast path
        use_fast_attention(model)
        saved = _saved_bytes(backbone(model), attender)
    is_packed = fast_path and saved is not None
    if saved is None:
        model.set_attn_implementation(own_attention)
        cached = max((layer.keys * layer.size for layer in by_layer), default=width)
        attender.cached_bytes = 2 * len(layers) * cached * dtype.itemsize
        attender.scores = len(layers) * heads if own_attention == "eager" else 0
        with suppress(Exception):  # if the model's operations depend on the data, `is_guess` tells the user
            saved = _saved_bytes(backbone(model), None)
    return Footprint(
        parameters=_count(counted.parameters()),
        trained=_count(parameter for parameter in counted.parameters() if parameter.requires_grad),
        layers=len(layers),
        largest_layer=max(layers),
        outside_layers=_count(counted.parameters()) - sum(layers),
        width=width,
        vocabulary=text.vocab_size if head == "policy" else 0,
        is_stored_in_bf16=torch.bfloat16 in (config.dtype, text.dtype),
        saved_bytes_per_token=saved or _SAVED_PER_WIDTH * len(layers) * width * dtype.itemsize,
        is_guess=not saved,
        cached_bytes_per_token=attender.cached_bytes,
        heads=heads,
        cached_heads=min((layer.keys for layer in by_layer), default=1),
        scores_per_pair=attender.scores,
        is_packed=is_packed,
        has_chunked_head=fast_path,
        plain_tokens=plain_tokens(config),
        only_exported=only_exported,
    )


def _count(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)


class _Attender:
    """This stand-in keeps for backward what a flash kernel does, and counts what a cache would hold."""

    cached_bytes = 0
    scores = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        self.cached_bytes += (key.nbytes + value.nbytes) // _TOKENS
        if layer.softcap is not None or layer.sinks is not None:
            self.scores += query.shape[1]
        return _Flash.apply(query, key, value).transpose(1, 2).clone(memory_format=torch.contiguous_format)


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = query.new_empty(*query.shape[:3], value.shape[3])
        ctx.save_for_backward(query, key, value, output)
        return output


def _saved_bytes(model: Any, attender: _Attender | None) -> int:
    """Return the bytes per token that autograd keeps from a forward pass."""
    storages: dict[int, Any] = {}

    def note(tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        storages[id(storage)] = storage

    with FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad():
        own = dict(model.named_parameters()) | dict(model.named_buffers())
        fakes = {n: torch.empty(t.shape, dtype=t.dtype, requires_grad=t.requires_grad) for n, t in own.items()}
        ids = torch.zeros(1, _TOKENS, dtype=torch.long)
        inputs = {"input_ids": ids, "use_cache": False} if attender is None else fast_inputs(ids, ids, attender)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: ids):
            torch.func.functional_call(model, fakes, kwargs=inputs)
    weights = {id(tensor.untyped_storage()) for tensor in fakes.values()}
    return sum(storage.nbytes() for key, storage in storages.items() if key not in weights) // _TOKENS
