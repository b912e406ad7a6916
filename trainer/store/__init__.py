"""The run directory: metrics, rollouts, checkpoints and exported models."""
