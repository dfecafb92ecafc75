"""Benchmarks and checks. Everything here only calls the package."""
