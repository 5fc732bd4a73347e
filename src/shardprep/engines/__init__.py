"""An adapter over the loader for each inference engine."""
