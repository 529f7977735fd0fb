"""Benchmarks of skctx against baselines: python -m benchmarks --help."""
