"""The Ray launcher. No other package imports Ray."""
