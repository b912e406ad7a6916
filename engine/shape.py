"""Reading off a model how many operations a token takes."""

from typing import Any

from torch import nn

from engine.networks import blocks
from framework.flops import Shape


def shape_of(model: Any) -> Shape:
    """Of its text model. Only the experts that a token goes to count."""
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    text_model = model if config is model.config else model.get_decoder()
    chosen, total, trained = getattr(config, "num_experts_per_tok", None), 0.0, 0.0
    for name, module in text_model.named_modules():
        for weight in () if module is head or isinstance(module, nn.Embedding) else module.parameters(recurse=False):
            share = chosen / len(weight) if chosen and "experts" in name and weight.ndim == 3 else 1.0
            total += (size := share * weight.numel() * (weight.ndim > 1))
            trained += size * weight.requires_grad
    heads = getattr(config, "num_attention_heads", 0)
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    size = getattr(config, "head_dim", None) or (config.hidden_size // heads if heads else 0)
    layers = sum("attention" in kind and "linear" not in kind for kind in kinds)
    last = sum(
        [0, *(weight.numel() for weight in block.parameters() if weight.ndim == 2)][-1] for block in blocks(model)
    )
    head_size, is_head_trained = (head.weight.numel(), head.weight.requires_grad) if head else (0, False)
    return Shape(total, trained, last, 2 * heads * size * layers, head_size, is_head_trained, layers)
