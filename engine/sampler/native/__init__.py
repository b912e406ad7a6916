"""The native sampler, which runs a transformers model on any device."""
