"""Axes, cuts and the plan: which indices go to which rank. No I/O."""
