"""Rendering conversations with a chat template, and finding the tokens to train on."""
