"""Parallelism, as functions applied to a model that knows nothing of it."""
