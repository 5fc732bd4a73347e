"""What every package needs: errors, limits, dtypes, JSON, checksums, messages and threads."""
