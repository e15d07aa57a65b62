"""Showing results: the terminal, HTML, CSV, TensorBoard and Weights & Biases."""
