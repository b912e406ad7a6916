"""Attention over packed tokens, which transformers' models enter through its attention interface."""
