"""The cheapest changes that would make a job fit in memory, found by predicting them."""
