"""From a model folder or Hub repo to tensors. Nothing here knows of families or torch."""
