"""Reading off a model how many operations a token takes."""

from typing import Any, NamedTuple

from torch import nn

from engine.model.networks import blocks
from framework.planning.flops import Shape


class Heads(NamedTuple):
    """The numbers of query and key heads in a layer's attention, and the size of one."""

    queries: int
    keys: int
    size: int


def attention_heads(config: Any) -> list[Heads]:
    """Return an entry for each layer that attends, given a text model's config. Gemma 4's layers differ."""
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config] * len(kinds)
    return [
        Heads(
            queries,
            getattr(layer, "num_key_value_heads", None) or queries,
            getattr(layer, "head_dim", None) or layer.hidden_size // queries,
        )
        for kind, layer in zip(kinds, layers, strict=True)
        if "attention" in kind and "linear" not in kind and (queries := getattr(layer, "num_attention_heads", 0))
    ]


def shape_of(model: Any) -> Shape:
    """Of its text model. Only the experts that a token goes to count."""
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    text_model = model if config is model.config else model.get_decoder()
    chosen = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None)
    total = trained = 0.0
    for name, module in text_model.named_modules():
        for weight in () if module is head or isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            share = chosen / len(weight) if chosen and "experts" in name and weight.ndim == 3 else 1.0
            total += (size := share * weight.numel() * (weight.ndim > 1))
            trained += size * weight.requires_grad
    layers = attention_heads(config)
    per_pair = sum(2 * layer.queries * layer.size for layer in layers)
    last = sum(
        [0, *(weight.numel() for weight in block.parameters() if weight.ndim == 2)][-1] for block in blocks(model)
    )
    head_size, is_head_trained = (head.weight.numel(), head.weight.requires_grad) if head else (0, False)
    return Shape(total, trained, last, per_pair, head_size, is_head_trained, len(layers))
