"""The sampler that runs vLLM's engine."""
