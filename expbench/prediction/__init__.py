"""Predicting a job: one step recorded without weights, and played against a hardware profile."""
