"""What runs in the script's own Python, which needs no package but torch."""
