"""Finding models and adapters, and checking them before any weights load."""
