"""Showing results: the terminal and TensorBoard."""
