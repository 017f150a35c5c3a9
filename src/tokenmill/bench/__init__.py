"""Benchmarks and evaluations behind `tokenmill bench` and `tokenmill eval`. Nothing is public."""
