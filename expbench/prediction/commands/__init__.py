"""Predicting a user's script or command, by running it without weights until it has taken a step.

running.py -> agent.py (isolates) -> the command -> inside/ (fakes and records) -> jobs.py
"""
