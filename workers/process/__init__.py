"""The code that runs in a worker's process."""
