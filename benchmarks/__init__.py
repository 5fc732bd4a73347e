"""The suites that `python -m benchmarks` runs, from the root of the checkout."""
