"""The parts of scripts/check_engines.py."""
