"""A transformers model as Windlass runs it: loading, heads, LoRA, the start-up probe and export."""
