"""Benchmarks against baseline libraries. Run ``python -m benchmarks.<name>`` from the repo root."""
