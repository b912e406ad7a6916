"""Reward functions: the built-in ones, and the processes that run any of them."""
