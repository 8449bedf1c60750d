"""Shared infrastructure: errors, file I/O, paths, setting parsing and plugin loading."""
