"""Workloads: the built-in models and the adapter for a user's own."""
