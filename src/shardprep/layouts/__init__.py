"""What an output folder holds, and for whom."""
