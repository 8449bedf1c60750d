"""Builds tables, statistics and HTML pages from records. It never imports torch."""
