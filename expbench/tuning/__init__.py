"""The search space of `expbench tune`, and the search. sweep/tuner.py launches what it chooses."""
