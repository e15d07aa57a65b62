"""Measured over predicted time, from the 10th to the 90th percentile of the validation runs.

benchmarks/prediction_accuracy.py prints them. Each run is predicted with its source left out of
the fit.
"""

RANGE = (0.83, 1.22)
RANGE_IF_MEASURED = (0.86, 1.17)  # after scaling each source by one factor, as an anchor does
