"""Races whole models. Run `python -m benchmarks.models --help`."""
