"""Races tileformer against PyTorch. Run `python -m benchmarks --help`."""
