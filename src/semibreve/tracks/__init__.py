"""A package for each track, and `speech` for what three of them share."""
