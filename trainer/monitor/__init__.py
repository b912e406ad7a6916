"""Watching a run: the terminal, warnings, throughput, trackers and the report."""
