"""The reading track: verification that a known prompt was read correctly."""
