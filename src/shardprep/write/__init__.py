"""Runs a plan: threads, checksums and the resume journal. Knows nothing of families."""
