"""Reading off a model how many operations a token takes."""

from typing import Any

from torch import nn

from engine.attention.heads import attention_heads
from engine.model.networks import blocks
from framework.planning.flops import Shape


def shape_of(model: Any) -> Shape:
    """Count the multiply-adds of the text model. Only the experts that a token is routed to count."""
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
