"""The tagging track: one class per clip."""
