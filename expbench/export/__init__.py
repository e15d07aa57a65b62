"""A job as a standalone torchrun script. Only `command` and what it imports work without torch."""
