"""The step that the server runs over a paged cache."""
