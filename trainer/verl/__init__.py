"""Translating a command line that was written for verl."""
