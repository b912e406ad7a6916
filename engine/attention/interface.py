"""The attention function that transformers' models call on the fast path.

A model describes each layer's attention in two places: the mask that it asks for, and the arguments that it passes.
Both are read here, and anything that is not understood sends the model to the plain path.
"""

import math
import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from framework.planning.memory import BLOCK_SCORES

IMPLEMENTATION = "windlass"

_LAYER_TYPES = {"full_attention", "sliding_attention"}
# These arguments are passed down from the model's forward call, and mean nothing to attention.
_BYSTANDERS = {"position_ids", "cache_position", "return_dict", "output_router_logits"}


class Declined(Exception):
    """The model does something that the fast path does not reproduce."""


@dataclass(frozen=True)
class LayerAttention:
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None

    def is_plain_within(self, tokens: int) -> bool:
        return self.softcap is None and self.sinks is None and tokens <= (self.window or tokens)


class Attender(Protocol):
    """An attender computes one input's attention, from (batch, heads, tokens, size) to (batch, tokens, heads, size)."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor: ...


def use_fast_attention(model: Any) -> None:
    """Make the model call our attention, or raise `Declined` if its config or its class rules that out."""
    config = model.config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
        raise Declined(f"it has {' and '.join(sorted(others))} layers")
    if getattr(model, "_is_stateful", False):
        raise Declined("it has recurrent layers")
    if getattr(config, "attention_chunk_size", None):
        raise Declined("it attends in chunks")
    model.set_attn_implementation(IMPLEMENTATION)
    if config._attn_implementation != IMPLEMENTATION:
        raise Declined("it does not use transformers' attention interface")


def plain_tokens(config: Any) -> float:
    """Return the length up to which no layer meets a window or a soft cap, as far as the config tells."""
    config = config.get_text_config()
    if getattr(config, "attn_logit_softcapping", None):
        return 0
    return getattr(config, "sliding_window", None) or torch.inf


def fast_inputs(ids: Tensor, positions: Tensor, attender: Attender) -> dict[str, Any]:
    # Without a mask, transformers searches the ids and positions for padding and packing, and waits for the device.
    return {
        "input_ids": ids,
        "position_ids": positions,
        "attention_mask": torch.ones_like(ids, dtype=torch.bool),
        "use_cache": False,
        "windlass_attender": attender,
    }


class _CausalMask:
    """This passes through the model in place of a mask, and carries the window that eager attention would obey."""

    def __init__(self, *, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> None:
        if use_vmap:  # transformers sets this when the model lays a pattern of its own over the causal one
            raise Declined("it has an attention mask of its own")
        self.window = local_size

    def __getitem__(self, index: Any) -> "_CausalMask":
        """Accept a slice that keeps all positions, which Gemma 4 takes before the layers that reuse keys."""
        if not isinstance(index, tuple) or any(part not in (slice(None), slice(0, None)) for part in index):
            raise Declined("it cuts its attention mask")
        return self


@torch.compiler.disable  # what it does depends on each micro-batch's lengths
def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    windlass_attender: Attender | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    dropout: float = 0.0,
    **others: Any,
) -> tuple[Tensor, None]:
    if windlass_attender is None or not isinstance(attention_mask, _CausalMask):
        raise Declined("its layers do not pass their mask and arguments on to attention")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise Declined("its attention is not causal")
    if sliding_window and sliding_window != attention_mask.window:
        raise Declined("its mask and its attention disagree about the sliding window")
    unknown = [name for name, got in others.items() if name not in _BYSTANDERS and got is not None and got is not False]
    if unknown or dropout:
        raise Declined(f"its attention takes {', '.join(unknown) or 'dropout'}")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    return windlass_attender.attend(
        query, key, value, LayerAttention(scale, attention_mask.window, softcap, s_aux)
    ), None


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _CausalMask)


def causal_attention(query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
    """Attend within sequences of one length, whose last tokens are the queries. Backward keeps no scores."""
    is_square, sizes = query.shape[2] == key.shape[2], (query.shape[1], key.shape[1], key.shape[3], value.shape[3])
    if layer.is_plain_within(key.shape[2]) and has_fused_kernel(query.device, query.dtype, *sizes, is_square):
        return _sdpa(query, key, value, layer.scale)
    return _in_blocks(query, key, value, layer)


def _sdpa(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Call SDPA in the way that flash kernels need: without a mask tensor, and with all inputs in one memory layout.

    XPU's kernel in torch 2.10 and 2.11 takes no other inputs.
    """
    query, key, value = (states.transpose(1, 2).contiguous().transpose(1, 2) for states in (query, key, value))
    queries, keys = query.shape[2], key.shape[2]
    bias = causal_lower_right(queries, keys) if queries < keys else None
    return scaled_dot_product_attention(
        query, key, value, bias, is_causal=bias is None, scale=scale, enable_gqa=query.shape[1] != key.shape[1]
    )


@cache
def has_fused_kernel(
    device: torch.device,
    dtype: torch.dtype,
    heads: int,
    key_heads: int,
    key_size: int,
    value_size: int,
    is_square: bool,
) -> bool:
    """Test whether SDPA has a fused kernel for these sizes. Without one, it silently keeps a tensor of all scores."""
    queries, keys, saved = 19 if is_square else 11, 19, list[torch.Size]()
    shapes = [(heads, queries, key_size), (key_heads, keys, key_size), (key_heads, keys, value_size)]
    noting = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor.shape), lambda nothing: nothing
    )
    with torch.inference_mode(False), torch.enable_grad(), noting, warnings.catch_warnings(action="ignore"):
        query, key, value = (torch.zeros(2, *shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes)
        _sdpa(query, key, value, 1.0)
    return (2, heads, queries, keys) not in saved


def _in_blocks(query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
    """Take a block of queries at a time, with only the keys that they see. Backward computes its scores again."""
    batch, heads, queries, _ = query.shape
    keys, outputs = key.shape[2], []
    window = min(layer.window or keys, keys)
    rows = max(BLOCK_SCORES // (batch * heads), 1)  # a budget for the queries times the keys that they see
    rows = max(rows // keys, (math.isqrt(window**2 + 4 * rows) - window) // 2, 1)
    for first, block in zip(range(keys - queries, keys, rows), query.split(rows, 2), strict=True):
        seen = slice(max(first - window + 1, 0), first + block.shape[2])
        arguments = (block, key[:, :, seen], value[:, :, seen], layer)
        if torch.is_grad_enabled():
            outputs.append(checkpoint(_block, *arguments, use_reentrant=False, preserve_rng_state=False))
        else:
            outputs.append(_block(*arguments))
    return torch.cat(outputs, 2)


def _block(query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
    keys = key.shape[2]
    positions = torch.arange(keys - query.shape[2], keys, device=query.device)
    return masked_attention(query, key, value, visible(positions[None], keys, layer.window), layer)


def visible(positions_BQ: Tensor, keys: int, window: int | None) -> Tensor:
    """Return a mask of the keys that the queries at these positions see. Each sees itself, so no row is empty."""
    distance = positions_BQ[:, None, :, None] - torch.arange(keys, device=positions_BQ.device)
    return (distance >= 0) & (distance < window) if window else distance >= 0


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask_B1QK: Tensor, layer: LayerAttention) -> Tensor:
    """Attend under a mask. Query heads that share a key head are folded into one, so keys are never repeated."""
    batch, heads, queries, size = query.shape
    folded = query.reshape(batch, key.shape[1], -1, size)
    if queries > 1:
        mask_B1QK = mask_B1QK.repeat(1, 1, heads // key.shape[1], 1)
    if layer.softcap is None and layer.sinks is None:
        output = scaled_dot_product_attention(folded, key, value, mask_B1QK, scale=layer.scale)
    else:
        output = attention_weights((folded @ key.mT).float() * layer.scale, mask_B1QK, layer).to(value.dtype) @ value
    return output.reshape(batch, heads, queries, -1)


def attention_weights(scores_BHQK: Tensor, mask: Tensor, layer: LayerAttention) -> Tensor:
    """Apply the soft cap, the mask, the sinks and the softmax to scaled fp32 scores with folded query heads."""
    batch, heads, rows, keys = scores_BHQK.shape
    if layer.softcap is not None:
        scores_BHQK = (scores_BHQK / layer.softcap).tanh() * layer.softcap
    scores_BHQK = scores_BHQK + mask if mask.is_floating_point() else scores_BHQK.masked_fill(~mask, -torch.inf)
    if layer.sinks is not None:  # one more score per head, which takes a share of the weight and adds no value
        sinks = layer.sinks.float().repeat_interleave(heads * rows // len(layer.sinks)).view(1, heads, rows, 1)
        scores_BHQK = torch.cat([scores_BHQK, sinks.expand(batch, -1, -1, -1)], dim=-1)
        return scores_BHQK.softmax(-1)[..., :keys]
    return scores_BHQK.softmax(-1)
