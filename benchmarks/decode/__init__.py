"""Races the cache's kernels. Run `python -m benchmarks.decode --help`."""
