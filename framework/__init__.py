"""The plain library: settings, batches, algorithms, data and rewards. No Ray, no device."""
