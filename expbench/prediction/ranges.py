"""Measured over predicted time, from the 10th to the 90th percentile of the validation runs.

benchmarks/prediction_accuracy.py prints them. Each run is predicted with its source left out of
the fit. Only sources with 30 runs or more count, and each counts the same.
"""

RANGE = (0.8, 1.25)
RANGE_IF_MEASURED = (0.88, 1.17)  # after scaling each source by one factor, as an anchor does
