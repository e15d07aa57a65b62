"""From raw samples to figures and warnings."""
