"""Word detection (keyword spotting), the reading track's second task: whether a word occurs in a window."""
