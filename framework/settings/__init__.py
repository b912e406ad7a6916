"""The settings: their types, their limits and the checks that span several of them."""
