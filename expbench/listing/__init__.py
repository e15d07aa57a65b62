"""`expbench list`: past runs, read from the few fields that a row needs."""
