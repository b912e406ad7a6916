"""Sampling responses from a copy of the model that is separate from the one being trained."""
