"""The definition of every setting: its type, default and meaning. Run scripts/write_settings.py after a change."""
