"""Loading a stored model, and active learning with it."""
