"""Benchmarks of Semibreve against plain PyTorch baselines, measured in the same run."""
