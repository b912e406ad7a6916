"""Settings, batches, algorithms, data and rewards, none of which depends on Ray or on a device."""
