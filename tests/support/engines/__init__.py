"""The parts of tests/check_engines.py."""
