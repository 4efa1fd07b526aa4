"""Trains one model in bfloat16 and in FP8. Run `python -m benchmarks.convergence --help`."""
