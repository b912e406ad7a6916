"""Sampling responses on one device, from unsharded weights and without collectives."""
