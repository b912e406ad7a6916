"""What one step does: the online recipe samples and learns, and the offline one learns from the data."""
