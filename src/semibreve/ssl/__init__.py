"""Functions and modules that semi-supervised methods share."""
