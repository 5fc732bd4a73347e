"""Runs a plan: takes the output over, writes each part, and commits. Knows nothing of families."""
