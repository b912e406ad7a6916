"""The memory-mapped cache of rows and their tokens."""
