"""Reading the sizes of a model's attention heads from its config."""

from typing import Any, NamedTuple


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


def key_value_share(config: Any) -> float:
    """Return an upper estimate of the keys' and values' share of the activations that a layer saves for backward.

    Besides them, a layer saves at least the queries, attention's output, and four vectors of the hidden size for its
    norms and its MLP.
    """
    shares = (
        heads.keys * heads.size / ((heads.queries + heads.keys) * heads.size + 2 * config.hidden_size)
        for heads in attention_heads(config)
    )
    return max(shares, default=1.0)
