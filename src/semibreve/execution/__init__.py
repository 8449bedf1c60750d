"""Executing a run, checking a method and estimating training time."""
