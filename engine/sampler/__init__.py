"""Sampling responses from a copy of the model that is apart from the one being trained."""
