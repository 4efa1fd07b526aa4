"""Races FP8 against 16 bits and its peers. Run `python -m benchmarks.fp8 --help`."""
