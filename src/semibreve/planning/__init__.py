"""Resolves names, settings and suites into runs with their keys. This package never imports torch."""
