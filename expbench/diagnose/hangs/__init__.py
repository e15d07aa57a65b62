"""Which ranks a hung job waits for, from torch's flight-recorder dumps and Python's stacks."""
