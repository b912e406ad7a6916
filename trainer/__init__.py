"""The driver: the command line, the loop and its step, and what a run shows and stores."""
