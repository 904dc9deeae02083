"""Benchmarks, tuning and checks, as functions. The commands are in `vecenv.cli`."""
