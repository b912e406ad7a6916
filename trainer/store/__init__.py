"""The run directory: metrics, rollouts and checkpoints."""
