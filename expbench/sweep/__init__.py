"""The driver: from a command line to finished run directories."""
