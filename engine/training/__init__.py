"""Training with FSDP2: sharding, updates and the ranks' checkpoint files."""
