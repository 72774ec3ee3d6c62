"""Benchmarks: datasets, methods, metrics, reports and speed measurements."""
