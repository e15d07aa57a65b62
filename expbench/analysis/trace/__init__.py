"""From Kineto traces to where the time went, and what to try."""
