"""Models, their inputs and their caches."""
