"""Decoding attention by torch's flash kernel, which follows each sequence's table of blocks itself."""

import inspect
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from engine.attention.interface import LayerAttention
from engine.sampler.native.cache import KvCache, Layers, Places

_LARGEST_HEAD = 256


def _varlen_attn() -> Callable[..., Any]:
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn


def flash_takes(layers: Layers, dtype: torch.dtype) -> bool:
    """Return whether this version of torch takes a block table, and its kernel can do what these layers ask for."""
    if not find_spec("torch.nn.attention.varlen") or "block_table" not in inspect.signature(_varlen_attn()).parameters:
        return False
    sizes = [size for _, size in layers.shapes]
    has_usual_heads = sizes[::2] == sizes[1::2] and all(size % 8 == 0 and size <= _LARGEST_HEAD for size in sizes)
    is_plain = all(layer.softcap is None and layer.sinks is None for layer in layers.kinds)
    return dtype == torch.bfloat16 and has_usual_heads and is_plain


class TableAttention:
    """Attention for one new token of each sequence. W counts the blocks of the longest one."""

    def __init__(self, cache: KvCache, new: Places, positions_B: Tensor, slots_BW: Tensor) -> None:
        self._states, self._new, self._longest = iter(cache.states), new, slots_BW.shape[1] * cache.block_tokens
        self._slots_BW, self._lengths_B = slots_BW.int(), positions_B.int() + 1
        self._bounds = torch.arange(len(positions_B) + 1, dtype=torch.int32, device=cache.device)
        self._key_bounds = self._bounds * self._longest

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer: LayerAttention) -> Tensor:
        keys, values = next(self._states), next(self._states)
        self._new.write(keys, key)
        self._new.write(values, value)
        output = _varlen_attn()(
            query=query[:, :, 0],
            key=keys.transpose(1, 2),  # the kernel follows all strides but the last
            value=values.transpose(1, 2),
            cu_seq_q=self._bounds,
            cu_seq_k=self._key_bounds,  # required, but `seqused_k` and the block table override it
            max_q=1,
            max_k=self._longest,
            scale=layer.scale,
            # Only without any window does the kernel fold the query heads and divide long sequences among its units.
            window_size=(layer.window - 1, 0) if layer.window else (-1, -1),
            enable_gqa=True,
            seqused_k=self._lengths_B,
            block_table=self._slots_BW,
        )
        return output[:, None]
