"""What runs in the ranks. Rank 0 schedules and samples; the others only compute."""
