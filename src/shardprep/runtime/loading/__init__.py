"""Checks a rank's files, and puts their tensors into its model."""
