"""Folds, leak detection and label budgets."""
