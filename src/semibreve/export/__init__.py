"""The model file, and the traced graphs that it holds."""
