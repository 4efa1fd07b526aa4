"""Races transformers' `generate`. Run `python -m benchmarks.generation --help`."""
