"""The lazy tensor, and the views that compute one from others as it streams."""
